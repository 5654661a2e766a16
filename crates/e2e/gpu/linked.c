// A library that links to the driver, as a program built with -lcuda does. For tests of the cap.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#define FUNCTIONS(F) \
    F(cuMemAlloc_v2) F(cuMemAllocPitch_v2) F(cuMemAllocManaged) F(cuMemFree_v2) F(cuMemCreate) F(cuMemRelease) \
    F(cuMemAllocAsync) F(cuMemAllocFromPoolAsync) F(cuMemFreeAsync) F(cuMemPoolCreate) F(cuArrayCreate_v2) \
    F(cuArray3DCreate_v2) F(cuMipmappedArrayCreate) F(cuArrayDestroy) F(cuMipmappedArrayDestroy) F(cuMemGetInfo_v2) \
    F(cuDeviceTotalMem_v2) F(cuMemPoolDestroy)
#define DECLARE(name) int name();
#define MATCH(name) if (!strcmp(wanted, #name)) return name;

FUNCTIONS(DECLARE)

void *linked(const char *wanted) {
    FUNCTIONS(MATCH)
    return 0;
}

// Compiled without optimisation, so that dlsym sees this library as its caller.
void *next(const char *name) { return dlsym(RTLD_NEXT, name); }
