// Prints, as JSON, the nanoseconds that each kind of call takes with the driver that it finds. An
// allocation's figure is for one call: half of an allocation and its free. Run it with and without
// the cap. The argument is the number of calls in each of nine rounds, whose median is taken.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ROUNDS = 9, LIVE_ALLOCATIONS = 64, BYTES = 2 << 20 };
typedef int (*Function)();
static Function get_proc_address, allocate, release, allocate_async, release_async, create, release_handle;

static void check(int status, const char *what) {
    if (status) fprintf(stderr, "%s gave %d\n", what, status), exit(1);
}

static Function find(const char *name) {
    Function function = 0;
    get_proc_address(name, &function, 12000, (uint64_t)0, (void *)0);
    check(!function, name);
    return function;
}

static void linear(void) {
    uint64_t address;
    check(allocate(&address, (uint64_t)BYTES) || release(address), "cuMemAlloc");
}

static void pooled(void) {
    uint64_t address;
    check(allocate_async(&address, (uint64_t)BYTES, (void *)0) || release_async(address, (void *)0), "cuMemAllocAsync");
}

static void unmapped(void) {
    static const int pinned_on_device_0[16] = {1, 0, 1, 0};
    uint64_t handle;
    check(create(&handle, (uint64_t)BYTES, pinned_on_device_0, (uint64_t)0) || release_handle(handle), "cuMemCreate");
}

static int compare(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double nanoseconds(void (*pair)(void), int calls) {
    double rounds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int call = 0; call < calls; call += 2) pair();
        clock_gettime(CLOCK_MONOTONIC, &end);
        rounds[round] = ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls;
    }
    qsort(rounds, ROUNDS, sizeof *rounds, compare);
    return rounds[ROUNDS / 2];
}

int main(int count, char **arguments) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    check(count != 2 || !driver, "reading the argument, or loading the driver,");
    int calls = atoi(arguments[1]);
    get_proc_address = dlsym(driver, "cuGetProcAddress_v2");
    check(find("cuInit")(0) || find("cuDevicePrimaryCtxRetain")(&context, 0) || find("cuCtxSetCurrent")(context), "starting");
    allocate = find("cuMemAlloc"), release = find("cuMemFree");
    allocate_async = find("cuMemAllocAsync"), release_async = find("cuMemFreeAsync");
    create = find("cuMemCreate"), release_handle = find("cuMemRelease");
    uint64_t address;
    for (int live = 0; live < LIVE_ALLOCATIONS; live++) check(allocate(&address, (uint64_t)BYTES), "cuMemAlloc");

    // A launch costs nothing more if the program is given the driver's own function.
    Dl_info of_launch, of_allocate;
    check(!dladdr(find("cuLaunchKernel"), &of_launch) || !dladdr(allocate, &of_allocate), "dladdr");
    printf("{\"is_capped\": %s, \"is_launch_direct\": %s, \"calls\": {",
           strstr(of_allocate.dli_fname, "libcuda") ? "false" : "true", strstr(of_launch.dli_fname, "libcuda") ? "true" : "false");
    printf("\"cuMemAlloc\": %.1f, ", nanoseconds(linear, calls));
    printf("\"cuMemAllocAsync\": %.1f, ", nanoseconds(pooled, calls));
    printf("\"cuMemCreate\": %.1f}}\n", nanoseconds(unmapped, calls));
}
