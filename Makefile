# make            builds ./train_qwen: for CUDA where there is nvcc and an NVIDIA driver, else for the CPU
# make demo       fine-tunes a small real model; MODEL=hub-name-or-folder picks another
# make test       every test that this machine can run
# make gpu-check  the kernels, the model and NCCL on this machine's GPU; CHECKPOINT=folder CHATS=file add a real job
# make install    into PREFIX (/usr/local), under DESTDIR; make uninstall
# make dist       a source archive of the last commit, in build/
# make lint
#
# BACKEND=cuda|cpu  PRECISION=fp32|bf16  GPU_ARCH=90a  MPI=0  MPICC=  CUDA_HOME=  NCCL_HOME=  BLAS_FLAGS=  CPU_FLAGS=

# $(call in_pip,path) finds a file of NVIDIA's wheels, in the Python environment that is active.
in_pip = $(firstword $(wildcard $(addsuffix /$(1),$(shell python3 -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null))))
NVCC ?= $(or $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc),$(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc),\
	$(call in_pip,cu*/bin/nvcc))
nvcc := $(NVCC)
MPICC ?= mpicc
found_gpu := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]' | tr -d .)
BACKEND ?= $(if $(and $(nvcc),$(found_gpu)),cuda,cpu)
PRECISION ?= $(if $(filter cuda,$(BACKEND)),bf16,fp32)
GPU_ARCH ?= $(or $(found_gpu),90a)
MPI ?= $(if $(shell command -v $(MPICC)),1,$(if $(filter file,$(origin MPICC)),0,1))
BUILD ?= build/$(BACKEND)-$(PRECISION)$(if $(PORTABLE),-portable)$(if $(SANITIZE),-sanitize)
PREFIX ?= /usr/local
CPU_FLAGS ?= -march=native
BLAS_FLAGS ?= $(or $(shell pkg-config --cflags --libs openblas 2>/dev/null),-lopenblas)

ifeq ($(filter cpu-fp32 cpu-bf16 cuda-bf16,$(BACKEND)-$(PRECISION)),)
$(error BACKEND is cuda (with PRECISION=bf16) or cpu (with fp32 or bf16); found $(BACKEND) with $(PRECISION))
endif
MAKEFLAGS += $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc)) --no-print-directory

# ---------------------------------------------------------------------------------------------------------------------
# Flags

defines := -I. -D_GNU_SOURCE $(if $(filter bf16,$(PRECISION)),-DPRECISION_BF16)
sanitizers := $(if $(SANITIZE),-g -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all)
c_flags := -std=c11 -O3 -fno-math-errno -pthread -Wall -Wextra $(if $(WERROR),-Werror) $(defines) $(sanitizers)
cpu_kernel_flags := -fopenmp $(filter -I%,$(BLAS_FLAGS))
cpu_libs := -fopenmp -ldl $(filter-out -I%,$(BLAS_FLAGS))

# The toolkit's folders differ between NVIDIA's installer, conda and pip, so nvcc is asked. NCCL is the one beside the
# toolkit, else the compiler's own, else that of conda or pip.
ifeq ($(BACKEND),cuda)
cuda_root := $(or $(CUDA_HOME),$(realpath $(dir $(realpath $(shell command -v '$(nvcc)')))..))
nvcc_paths := $(shell '$(nvcc)' --dryrun -c -x cu /dev/null 2>&1 | sed -En 's/"//g; s/^.. (INCLUDES|LIBRARIES)=//p')
cuda_folders := $(sort $(abspath $(wildcard $(cuda_root)/lib64 $(cuda_root)/lib \
	$(patsubst -L%,%,$(filter-out %/stubs,$(filter -L%,$(nvcc_paths)))))))
with_nccl = $(firstword $(foreach home,$(1),$(if $(wildcard $(home)/include/nccl.h),$(realpath $(home)))))
compiler_has_nccl = $(shell printf '\043if __has_include(<nccl.h>)\nyes\n\043endif\n' | $(CC) -E -P - 2>/dev/null)
nccl_root := $(or $(NCCL_HOME),$(call with_nccl,$(cuda_root) $(cuda_root)/../nccl),\
	$(if $(compiler_has_nccl),,$(call with_nccl,$(CONDA_PREFIX) $(call in_pip,nccl))))
endif

# $(call library,name,folders) is a file, since pip has only libNAME.so.2, and -lNAME would pass it by for the system's.
library = $(firstword $(foreach folder,$(2),$(sort $(wildcard $(folder)/lib$(1).so $(folder)/lib$(1).so.*))))
search_in = $(foreach folder,$(1),-L$(folder) -Wl,-rpath,$(folder))
nccl_file := $(call library,nccl,$(if $(nccl_root),$(addprefix $(nccl_root)/,lib lib64 lib/*-linux-gnu)))
nccl_includes := $(if $(nccl_root),-I$(nccl_root)/include)
# Lazy binding lets the program start under too old a NCCL, and say so.
nccl_libs := $(if $(nccl_root),$(or $(nccl_file),$(nccl_root)/lib/libnccl.so) $(call search_in,$(dir $(nccl_file))),-lnccl) -Wl,-z,lazy
cuda_libs := $(call search_in,$(cuda_folders)) $(or $(call library,cublasLt,$(cuda_folders)),-lcublasLt) \
	-lcudart_static -lstdc++ -ldl -lrt

arch := $(patsubst 90,90a,$(GPU_ARCH))
nvcc_flags := -std=c++17 -O3 -gencode=arch=compute_$(arch),code=sm_$(arch) -Xcompiler -Wall,-Wextra $(defines) \
	$(if $(WERROR),-Werror all-warnings -Xcompiler -Werror) $(if $(PORTABLE),-DPORTABLE_KERNELS) $(nccl_includes)

linker := $(if $(filter 1,$(MPI)),$(MPICC),$(CC))
libs := $(if $(filter cuda,$(BACKEND)),$(nccl_libs) $(cuda_libs),$(cpu_libs)) -lm -pthread $(sanitizers) $(LDFLAGS)

# An archive has no .git, and may lie inside another repository; git wrote its commit into a file.
version := $(shell sed -n 's/^.define VERSION "\(.*\)".*/\1/p' lib/base/version.c)
commit := $(shell $(if $(wildcard .git),git describe --always --dirty --abbrev=12 --exclude='*',\
	grep -o '^[0-9a-f]\{12\}' lib/base/version_commit.txt) 2>/dev/null)

# ---------------------------------------------------------------------------------------------------------------------
# Programs

quoted = '$(subst ','\'',$(1))'
objects_of = $(patsubst %,$(BUILD)/%.o,$(basename $(1)))
transport := lib/ranks/transport_$(if $(filter 1,$(MPI)),mpi,none).c
kernel_objects := $(call objects_of,$(wildcard kernels/*.c kernels/$(BACKEND)/*.c kernels/$(BACKEND)/*.cu kernels/$(BACKEND)/*/*.cu))
objects := $(kernel_objects) $(call objects_of,$(filter-out lib/ranks/transport_%,$(wildcard lib/*/*.c)) $(transport))
op_objects := $(filter-out %/cpu/collectives.o $(BUILD)/kernels/cuda/collectives/nccl_%,$(kernel_objects)) $(BUILD)/lib/base/error.o
unit_tests := $(patsubst %.c,$(BUILD)/%,$(wildcard test/*/test_*.c))

.PHONY: all program unit-tests kernel-check fp8-scalings gpu-programs demo test gpu-check lint install uninstall dist clean always
.SECONDARY:
.DELETE_ON_ERROR:

# scripts/finetune.sh keeps the build up to date with the variables that it was last made with.
all: program
	@ln -sf $(BUILD)/train_qwen train_qwen
	@printf '%s\n' $(call quoted,$(MAKEOVERRIDES)) >$(BUILD)/variables
	@echo "./train_qwen is the $(BACKEND) build, in $(PRECISION)$(if $(filter cuda,$(BACKEND)), for sm_$(arch))."
	@$(if $(filter file,$(origin BACKEND)),$(if $(filter cpu,$(BACKEND)),\
		echo "Found no $(if $(nvcc),NVIDIA driver,nvcc). BACKEND=cuda builds for a GPU elsewhere."))
	@$(if $(filter 1,$(MPI)),,echo "It has no MPI and runs as one rank only. Install Open MPI or set MPICC for more.")

program: $(BUILD)/train_qwen
unit-tests: $(unit_tests)
kernel-check: $(BUILD)/kernel_check $(BUILD)/libreference.so
fp8-scalings: ; @echo "Nothing to build: finer FP8 scalings were slower and no better. See FP8 in docs/performance.md."

$(BUILD)/train_qwen $(BUILD)/test/report/idle_run $(BUILD)/test/model/fp8_products $(unit_tests): %: %.o $(objects)
	@echo "  link $@"
	@$(linker) $^ $(libs) -o $@

$(BUILD)/kernel_check: $(call objects_of,$(wildcard dev/kernel_check/*.cu)) $(op_objects)
	@echo "  link $@"
	@$(CC) $^ $(cuda_libs) -fopenmp -lm -pthread $(LDFLAGS) -o $@

$(BUILD)/tune_matmul: $(BUILD)/dev/tune_matmul.o $(op_objects)
	@echo "  link $@"
	@$(CC) $^ $(cuda_libs) -lm -pthread $(LDFLAGS) -o $@

# The CPU ops share their names with the CUDA ones, so kernel_check opens them as a library.
reference_sources := $(filter-out %/collectives.c,$(wildcard kernels/*.c kernels/cpu/*.c)) lib/base/error.c
$(BUILD)/libreference.so: $(reference_sources) $(wildcard kernels/*.h kernels/cpu/*.h) $(BUILD)/flags
	@echo "  link $@"
	@$(CC) $(c_flags) $(cpu_kernel_flags) $(CPU_FLAGS) -fPIC -shared -Wl,-Bsymbolic $(reference_sources) $(cpu_libs) -lm -o $@

# ---------------------------------------------------------------------------------------------------------------------
# Objects

compiler = $(CC)
$(BUILD)/lib/ranks/transport_mpi.o: compiler = $(MPICC)
$(BUILD)/kernels/cpu/%.o: extra_flags = $(cpu_kernel_flags) $(CPU_FLAGS)
$(BUILD)/lib/base/version.o: extra_flags = -DCOMMIT='"$(or $(commit),unknown)"'
$(BUILD)/lib/base/version.o: $(BUILD)/commit
compile_c = $(compiler) $(c_flags) $(extra_flags) $(CFLAGS) -x c
compile_cu = $(if $(filter cuda,$(BACKEND)),$(nvcc) $(nvcc_flags) $(NVCCFLAGS),$(compile_c))

# The list of an object's headers names it through BUILD, so it holds however that folder is spelled next time.
define compile
@mkdir -p $(@D)
@echo "  compile $<"
@$(1) -MMD -MP -c $< -o $@
@sed -i '1s|^[^:]*:|$$(BUILD)/$*.o:|' $(@:.o=.d)
endef

$(BUILD)/%.o: %.c $(BUILD)/flags
	$(call compile,$(compile_c))

$(BUILD)/%.o: %.cu $(BUILD)/flags
	$(call compile,$(compile_cu))

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)

# ---------------------------------------------------------------------------------------------------------------------
# Probes compile and link a call into each library, so that what is missing is named before the build starts.

comma := ,
# $(call probe,compiler,header,call,libraries,advice)
probe = printf '\043include <$(2)>\nint main(void) { $(3); return 0; }\n' | $(1) -x c - -x none $(4) -o $(@D)/probe \
	2>$(@D)/probe.log || { sed 's/^/    /' $(@D)/probe.log | head -n 5; echo "$(strip $(5))"; exit 1; } >&2
cuda_includes := $(nccl_includes) $(filter -I%,$(nvcc_paths))
settings := $(linker) $(c_flags) $(CFLAGS) $(CPU_FLAGS) $(libs) $(if $(filter cuda,$(BACKEND)),$(nvcc) $(nvcc_flags) $(NVCCFLAGS))
unchanged = [ "$$(cat $@ 2>/dev/null)" = '$(1)' ]

define nvcc_probes
[ -x "$$(command -v '$(nvcc)')" ] || { echo "Found no nvcc. Set CUDA_HOME or NVCC or build with BACKEND=cpu." >&2; exit 1; }; \
release=$$($(nvcc) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p'); \
[ -n "$$release" ] || { echo "$(nvcc) does not run. Set CUDA_HOME or NVCC to a toolkit that does." >&2; exit 1; }; \
[ '$(arch:a=)' -ge 80 ] 2>/dev/null || { echo "The kernels need sm_80 or later. Set GPU_ARCH to 80 or more." >&2; exit 1; }; \
$(nvcc) --list-gpu-code | grep -qx 'sm_$(arch:a=)' || \
	{ echo "CUDA $$release does not know sm_$(arch). Set CUDA_HOME to a later toolkit or set GPU_ARCH." >&2; exit 1; }; \
echo '__global__ void probe() {}' >$(@D)/probe.cu; \
$(nvcc) $(nvcc_flags) $(NVCCFLAGS) -c $(@D)/probe.cu -o $(@D)/probe 2>$(@D)/probe.log || { \
	sed 's/^/    /' $(@D)/probe.log | head -n 5; \
	echo "nvcc cannot compile a kernel. Set NVCCFLAGS='-ccbin g++-N' to a compiler that CUDA $$release takes."; exit 1; } >&2; \
printf '12.4\n%s\n' "$$release" | sort -CV || \
	echo "warning: CUDA $$release is untested and makes the delta rule slow. Set CUDA_HOME to 12.4 or later." >&2;
endef

define probes
$(call probe,$(CC),stdio.h,puts(""),,Cannot build a C program with $(CC). Install gcc or set CC.); \
$(if $(filter 1,$(MPI)),$(call probe,$(MPICC),mpi.h,MPI_Finalize(),,\
	Cannot build an MPI program with $(MPICC). Set MPICC or build for one rank with MPI=0.);) \
$(if $(filter cpu,$(BACKEND)),$(call probe,$(CC) $(cpu_kernel_flags),cblas.h,openblas_get_corename(),$(cpu_libs),\
	Cannot link OpenBLAS. Install it (libopenblas-dev; scripts/setup.sh does) or set BLAS_FLAGS.);,\
$(nvcc_probes) \
$(call probe,$(CC) $(cuda_includes),cublasLt.h,cublasLtGetVersion(),$(cuda_libs),\
	Cannot link cuBLASLt from $(cuda_root). Set CUDA_HOME.); \
$(call probe,$(CC) $(cuda_includes),nccl.h,ncclGetVersion(0),$(nccl_libs) $(cuda_libs),\
	Cannot link NCCL. Install it (libnccl-dev) or set NCCL_HOME to the folder with its include/ and lib/.); \
$(call probe,$(CC) $(cuda_includes),nccl.h,_Static_assert(NCCL_VERSION_CODE >= 21700$(comma) "too old"),,\
	This NCCL is older than 2.17. Set NCCL_HOME to a later one.);)
endef

# Each is rewritten only when its text changes, which rebuilds what depends on it.
$(BUILD)/flags: always
	@mkdir -p $(@D)
	@$(call unchanged,$(settings)) || { $(probes) echo '$(settings)' >$@; }

$(BUILD)/commit: always
	@mkdir -p $(@D)
	@$(call unchanged,$(commit)) || echo '$(commit)' >$@

# ---------------------------------------------------------------------------------------------------------------------
# Installing. libexec/train_qwen/ is laid out like a checkout, so the scripts work there unchanged.

# The shell leaves the ~ of `make install PREFIX=~/.local` as it is, unless it is bash.
prefix = $(call quoted,$(DESTDIR)$(if $(filter ~%,$(firstword $(PREFIX))),$(subst ~,$(HOME),$(PREFIX)),$(PREFIX)))
commands := download finetune report tokenize track
installed_scripts := $(commands:%=scripts/%.sh) scripts/python.sh $(filter-out scripts/make_tiny_model.py, \
	$(wildcard scripts/*.py scripts/*requirements.txt scripts/chatdata/*.py))

install: program
	@install -D $(BUILD)/train_qwen $(prefix)/bin/train_qwen
	@rm -rf $(prefix)/libexec/train_qwen/scripts
	@for file in $(installed_scripts); do \
		install -D -m $$([ -x $$file ] && echo 755 || echo 644) $$file $(prefix)/libexec/train_qwen/$$file || exit; done
	@install -D -m 644 -t $(prefix)/share/doc/train_qwen $(wildcard README.md docs/*.md) scripts/finetune.sbatch
	@ln -sf ../../bin/train_qwen $(prefix)/libexec/train_qwen/train_qwen
	@for name in $(commands); do \
		ln -sf ../libexec/train_qwen/scripts/$$name.sh $(prefix)/bin/train_qwen-$$name || exit; done
	@echo "Installed train_qwen (the $(BACKEND) build) and $(commands:%=train_qwen-%) in" $(prefix)/bin

uninstall:
	@rm -rf $(prefix)/libexec/train_qwen $(prefix)/share/doc/train_qwen
	@rm -f $(prefix)/bin/train_qwen $(foreach name,$(commands),$(prefix)/bin/train_qwen-$(name))

dist:
	@[ -e .git ] || { echo "make dist archives a git commit, and this folder is not a clone." >&2; exit 1; }
	@$(if $(filter %-dirty,$(commit)),echo "warning: changes that are not committed are left out." >&2)
	@mkdir -p build
	@git archive --prefix=train_qwen-$(version)/ --output=build/train_qwen-$(version).tar.gz HEAD
	@echo build/train_qwen-$(version).tar.gz

# ---------------------------------------------------------------------------------------------------------------------

demo:
	+@MODEL="$(MODEL)" scripts/demo.sh

test:
	+@test/run.sh

gpu-programs:
	@$(MAKE) BACKEND=cuda program kernel-check
	@$(MAKE) BACKEND=cuda PORTABLE=1 kernel-check
	@$(MAKE) BACKEND=cpu PRECISION=fp32 program

gpu-check: gpu-programs
	@dev/gpu_check.sh $(if $(CHECKPOINT),--checkpoint $(call quoted,$(CHECKPOINT))) $(if $(CHATS),--chats $(call quoted,$(CHATS)))

lint:
	@dev/lint.sh

clean:
	rm -rf build train_qwen
