# The trainer and its scripts on NVIDIA's CUDA image, which brings nvcc, cuBLASLt and NCCL. From the checkout:
#
#     git archive HEAD | docker build -t train_qwen -f scripts/Dockerfile --build-arg GPU_ARCH=90a -
#
# docs/nodes.md says how to run it. A driver below 580 needs an image of CUDA 12, such as 12.4.1-devel-ubuntu22.04.
ARG CUDA_IMAGE=13.0.2-devel-ubuntu24.04
FROM nvidia/cuda:${CUDA_IMAGE}

WORKDIR /usr/src/train_qwen
COPY scripts scripts
RUN scripts/setup.sh && rm -rf /var/lib/apt/lists/* /root/.cache

COPY Makefile README.md train_qwen.cu *.h ./
COPY docs docs
COPY kernels kernels
COPY lib lib
# No GPU is visible while an image is built, so the target is named. The installed scripts share setup.sh's libraries.
ARG GPU_ARCH=90a
RUN make BACKEND=cuda GPU_ARCH="${GPU_ARCH}" install && rm -rf build \
    && ln -s /usr/src/train_qwen/.venv /usr/local/libexec/train_qwen/.venv

# So that a bare mpirun starts as root, and leaves each rank all cores. Models are kept in the mounted folder.
ENV OMPI_ALLOW_RUN_AS_ROOT=1 \
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    OMPI_MCA_rmaps_base_oversubscribe=1 \
    OMPI_MCA_hwloc_base_binding_policy=none \
    HF_HOME=/job/huggingface
WORKDIR /job
CMD ["train_qwen-finetune", "--help"]
