#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "lib/ranks/transport.h"

enum { TAG_FAILURE };
static MPI_Comm communicators[N_GROUPS];
static Place place;

static void check(int result) {
    if (result == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    MPI_Error_string(result, text, &length);
    fail_run("MPI failed: %s", text);
}

const char *transport_name(void) {
    static char name[MPI_MAX_LIBRARY_VERSION_STRING];
    int length = 0;
    MPI_Get_library_version(name, &length);
    name[strcspn(name, ",\n")] = 0;
    return name;
}

Place transport_start(void) {
    int provided = 0;
    check(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided));
    MPI_Comm world = communicators[GROUP_WORLD] = MPI_COMM_WORLD;
    check(MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(world, &place.rank));
    check(MPI_Comm_size(world, &place.size));
    place.local_size = 1;
    return place;
}

Place transport_find_node(void) {
    MPI_Comm node = MPI_COMM_NULL;
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node));
    check(MPI_Comm_rank(node, &place.local_rank));
    check(MPI_Comm_size(node, &place.local_size));
    check(MPI_Comm_free(&node));
    return place;
}

void transport_split(int shard_ranks) {
    check(MPI_Comm_split(MPI_COMM_WORLD, place.rank / shard_ranks, place.rank, &communicators[GROUP_SHARD]));
    check(MPI_Comm_split(MPI_COMM_WORLD, place.rank % shard_ranks, place.rank, &communicators[GROUP_REPLICA]));
}

void transport_finish(void) { check(MPI_Finalize()); }

// MPI counts in ints, and a share of a large head passes 2 GiB: a message is one element of a type of its size.
static MPI_Datatype type_of(size_t bytes) {
    const int block_bytes = 1 << 20;
    MPI_Datatype types[2] = {MPI_DATATYPE_NULL, MPI_BYTE}, whole = MPI_DATATYPE_NULL;
    check(MPI_Type_contiguous(block_bytes, MPI_BYTE, &types[0]));
    int counts[2] = {(int)(bytes / block_bytes), (int)(bytes % block_bytes)};
    MPI_Aint offsets[2] = {0, (MPI_Aint)counts[0] * block_bytes};
    check(MPI_Type_create_struct(2, counts, offsets, types, &whole));
    check(MPI_Type_commit(&whole));
    check(MPI_Type_free(&types[0]));
    return whole;
}

void transport_broadcast(void *data, size_t bytes, int root, Group group) {
    MPI_Datatype type = type_of(bytes);
    check(MPI_Bcast(data, 1, type, root, communicators[group]));
    check(MPI_Type_free(&type));
}

void transport_all_gather(void *out, const void *in, size_t bytes, Group group) {
    MPI_Datatype type = type_of(bytes);
    bool in_place = in == (char *)out + group_rank(group) * bytes;
    check(MPI_Allgather(in_place ? MPI_IN_PLACE : in, 1, type, out, 1, type, communicators[group]));
    check(MPI_Type_free(&type));
}

void transport_all_to_all(void *out, const void *in, size_t bytes, Group group) {
    MPI_Datatype type = type_of(bytes);
    check(MPI_Alltoall(in, 1, type, out, 1, type, communicators[group]));
    check(MPI_Type_free(&type));
}

void transport_announce_failure(void) {
    MPI_Request *requests = allocate(place.size, sizeof(MPI_Request));
    for (int rank = 0; rank < place.size; rank++) {
        MPI_Isend(NULL, 0, MPI_BYTE, rank, TAG_FAILURE, MPI_COMM_WORLD, &requests[rank]);
    }
    int sent = 0;
    for (double start = MPI_Wtime(); !sent && MPI_Wtime() - start < 0.5;) {
        MPI_Testall(place.size, requests, &sent, MPI_STATUSES_IGNORE);
    }
    free(requests);
}

bool transport_failure_announced(void) {
    int announced = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, TAG_FAILURE, MPI_COMM_WORLD, &announced, MPI_STATUS_IGNORE);
    return announced;
}

void transport_abort(int exit_status) {
    MPI_Abort(MPI_COMM_WORLD, exit_status);
    _Exit(exit_status);
}
