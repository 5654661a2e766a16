// As much of the CUDA driver as the cap stands in front of, for tests. It only counts bytes.
//
// There are two cards of 40 GiB. CUDA_STAND_IN_REVERSED swaps their UUIDs. With -DSPARSE the driver
// lacks every call that the cap can do without.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, CAPTURE_UNSUPPORTED = 900 };
enum { CARDS = 2, BLOCKS = 4096, ON_DEVICE = 1, PER_THREAD = 2, RESERVED_MEM_CURRENT = 5, RELAXED = 2 };
static const uint64_t CARD_BYTES = 40ULL << 30, POOL_STEP = 32 << 20, PITCH_STEP = 512;

typedef struct { int type, handle_types, location, id; } Properties;
typedef struct { uint64_t width, height; unsigned format, channels; } Array2d;
typedef struct { uint64_t width, height, depth; unsigned format, channels, flags; } Array3d;
typedef struct { int device; } Context;
typedef struct { uint64_t reserved, used; int is_on_host, is_destroyed; } Pool;
// An allocation. Its handle is its index plus one, and its address is that times 2^40.
typedef struct { int references; uint64_t bytes, mapped_at; Context *context; Pool *pool; } Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block blocks[BLOCKS];
static Pool default_pools[CARDS];
static Context primaries[CARDS] = {{0}, {1}};
static int retained[CARDS];
static __thread Context *current = primaries;

// For the tests: the bytes that are really taken, whether a `_ptsz` form was called last, and
// whether pools find their unused memory too scattered to use.
uint64_t standInUsed;
int standInWasPerThread, standInIsFragmented;

// The stream that a graph is being captured from, and whether a call has spoilt that.
void *standInCapturedStream;
int standInIsCaptureSpoilt;
static __thread int capture_mode;

static int spoils_capture(int does) { return standInIsCaptureSpoilt |= does, does; }
static int is_captured(void *stream) { return stream && stream == standInCapturedStream; }
static int is_unsafe_now(void) { return spoils_capture(standInCapturedStream && capture_mode != RELAXED); }

static void count(int64_t bytes) { __atomic_add_fetch(&standInUsed, bytes, __ATOMIC_SEQ_CST); }

static int take(uint64_t *id, uint64_t bytes, Context *context, Pool *pool) {
    if (!id) return INVALID_VALUE;
    if (!pool && standInUsed + bytes > CARD_BYTES) return OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    uint64_t at = 0;
    while (at < BLOCKS && blocks[at].references) at++;
    if (at < BLOCKS) blocks[at] = (Block){1, bytes, 0, context, pool};
    pthread_mutex_unlock(&lock);
    if (at == BLOCKS) return OUT_OF_MEMORY;
    if (!pool) count(bytes);
    return *id = (at + 1) << 40, OK;
}

static Block *block(uint64_t id) {
    uint64_t at = (id >> 40) - 1;
    return at < BLOCKS && blocks[at].references ? blocks + at : 0;
}

static void trim(Pool *pool, uint64_t keep) {
    uint64_t left = pool->used > keep ? pool->used : keep;
    if (left >= pool->reserved) return;
    if (!pool->is_on_host) count(left - pool->reserved);
    pool->reserved = left;
}

static int give_back(uint64_t id) {
    pthread_mutex_lock(&lock);
    Block *found = block(id);
    if (found && --found->references == 0) {
        if (!found->pool) count(-found->bytes);
        else found->pool->used -= found->bytes;
        if (found->pool && found->pool->is_destroyed) trim(found->pool, 0);
    }
    pthread_mutex_unlock(&lock);
    return found ? OK : INVALID_VALUE;
}

static int end(Context *context) {
    for (uint64_t at = 0; at < BLOCKS; at++)
        if (blocks[at].references && blocks[at].context == context) give_back((at + 1) << 40);
    return OK;
}

static int from_pool(uint64_t *address, uint64_t bytes, Pool *pool, int is_per_thread) {
    uint64_t unused = standInIsFragmented ? 0 : pool->reserved - pool->used;
    uint64_t growth = bytes > unused ? (bytes - unused + POOL_STEP - 1) / POOL_STEP * POOL_STEP : 0;
    pool->reserved += growth, pool->used += bytes, standInWasPerThread = is_per_thread;
    if (!pool->is_on_host) count(growth);
    return take(address, bytes, 0, pool);
}

static uint64_t size_of(const Array3d *array) {
    uint64_t element = array->channels * (array->format == 0x20 ? 4 : 1);
    return array->width * (array->height ?: 1) * (array->depth ?: 1) * element;
}

int cuInit(unsigned flags) { return OK; }
int cuDriverGetVersion(int *version) { return *version = 13050, OK; }
int cuDeviceGetCount(int *cards) { return *cards = CARDS, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuLaunchKernel(void *function) { return OK; }
int cuDeviceTotalMem_v2(uint64_t *bytes, int device) { return *bytes = CARD_BYTES, OK; }
int cuMemGetInfo_v2(uint64_t *unused, uint64_t *all) { return *unused = CARD_BYTES - standInUsed, *all = CARD_BYTES, OK; }

int cuCtxSetCurrent(Context *context) { return current = context, OK; }
int cuCtxCreate_v2(Context **context, unsigned flags, int device) { return *(current = *context = malloc(sizeof *current)) = (Context){device}, OK; }
int cuCtxCreate_v3(Context **context, void *affinities, int count, unsigned flags, int device) { return cuCtxCreate_v2(context, flags, device); }
int cuCtxCreate_v4(Context **context, void *parameters, unsigned flags, int device) { return cuCtxCreate_v2(context, flags, device); }
int cuCtxDestroy_v2(Context *context) { return current = primaries, end(context); }
int cuDevicePrimaryCtxRetain(Context **context, int device) { return retained[device]++, *context = primaries + device, OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { return --retained[device] ? OK : end(primaries + device); }
int cuDevicePrimaryCtxReset_v2(int device) { return end(primaries + device); }

int cuMemAlloc_v2(uint64_t *address, uint64_t bytes) { return take(address, bytes, current, 0); }
int cuMemAllocManaged(uint64_t *address, uint64_t bytes, unsigned flags) { return cuMemAlloc_v2(address, bytes); }
int cuMemFree_v2(uint64_t address) { return give_back(address); }
int cuMemAllocPitch_v2(uint64_t *address, uint64_t *pitch, uint64_t width, uint64_t height, unsigned element) {
    *pitch = (width + PITCH_STEP - 1) / PITCH_STEP * PITCH_STEP;
    return cuMemAlloc_v2(address, *pitch * height);
}

int cuArray3DCreate_v2(uint64_t *array, const Array3d *shape) { return take(array, size_of(shape), current, 0); }
int cuArrayCreate_v2(uint64_t *array, const Array2d *shape) { return cuArray3DCreate_v2(array, &(Array3d){shape->width, shape->height, 0, shape->format, shape->channels}); }
int cuMipmappedArrayCreate(uint64_t *array, const Array3d *shape, unsigned levels) { return take(array, size_of(shape) / 4 * (levels > 1 ? 5 : 4), current, 0); }
int cuArrayDestroy(uint64_t array) { return give_back(array); }
int cuMipmappedArrayDestroy(uint64_t array) { return give_back(array); }

int cuMemCreate(uint64_t *handle, uint64_t bytes, const Properties *where, uint64_t flags) { return take(handle, where->location == ON_DEVICE ? bytes : 0, 0, 0); }
int cuMemRelease(uint64_t handle) { return give_back(handle); }
int cuMemMap(uint64_t address, uint64_t bytes, uint64_t offset, uint64_t handle, uint64_t flags) {
    Block *found = block(handle);
    return found ? (found->references++, found->mapped_at = address, OK) : INVALID_VALUE;
}
int cuMemUnmap(uint64_t address, uint64_t bytes) {
    for (uint64_t at = 0; at < BLOCKS; at++)
        if (blocks[at].references && blocks[at].mapped_at - address < bytes) blocks[at].mapped_at = 0, give_back((at + 1) << 40);
    return OK;
}
int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address) {
    for (uint64_t at = 0; at < BLOCKS; at++)
        if (blocks[at].references && address - blocks[at].mapped_at < blocks[at].bytes) return blocks[at].references++, *handle = (at + 1) << 40, OK;
    return INVALID_VALUE;
}

int cuMemPoolCreate(Pool **pool, const Properties *where) { return *(*pool = malloc(sizeof **pool)) = (Pool){.is_on_host = where->location != ON_DEVICE}, OK; }
int cuMemPoolDestroy(Pool *pool) { return pool->is_destroyed = 1, trim(pool, 0), OK; }
int cuMemPoolTrimTo(Pool *pool, uint64_t keep) { return is_unsafe_now() ? CAPTURE_UNSUPPORTED : (trim(pool, keep), OK); }
int cuMemAllocAsync(uint64_t *address, uint64_t bytes, void *stream) { return is_captured(stream) ? OK : from_pool(address, bytes, default_pools + current->device, 0); }
int cuMemAllocAsync_ptsz(uint64_t *address, uint64_t bytes, void *stream) { return from_pool(address, bytes, default_pools + current->device, 1); }
int cuMemAllocFromPoolAsync(uint64_t *address, uint64_t bytes, Pool *pool, void *stream) { return from_pool(address, bytes, pool, 0); }
int cuMemAllocFromPoolAsync_ptsz(uint64_t *address, uint64_t bytes, Pool *pool, void *stream) { return from_pool(address, bytes, pool, 1); }
int cuMemFreeAsync(uint64_t address, void *stream) { return give_back(address); }
int cuMemFreeAsync_ptsz(uint64_t address, void *stream) { return give_back(address); }

#ifndef SPARSE
int cuCtxGetCurrent(Context **context) { return *context = current, OK; }
int cuCtxGetDevice(int *device) { return *device = current->device, OK; }
int cuDeviceGetMemPool(Pool **pool, int device) { return *pool = default_pools + device, OK; }
int cuStreamGetDevice(void *stream, int *device) { return spoils_capture(is_captured(stream)) ? CAPTURE_UNSUPPORTED : cuCtxGetDevice(device); }
int cuStreamIsCapturing(void *stream, int *status) { return *status = is_captured(stream), OK; }
int cuStreamSynchronize(void *stream) { return OK; }
int cuMemPoolGetAttribute(Pool *pool, int attribute, uint64_t *value) { return attribute == RESERVED_MEM_CURRENT && !is_unsafe_now() ? (*value = pool->reserved, OK) : INVALID_VALUE; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, OK;
}
int cuDeviceGetUuid(unsigned char uuid[16], int device) {
    memset(uuid, 0, 16);
    return uuid[15] = getenv("CUDA_STAND_IN_REVERSED") ? CARDS - device : device + 1, OK;
}
#endif

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *outcome);

// Of the forms that suit a lookup, the last is given.
#define PLAIN(name) {#name, name}
#define SINCE(name, suffix, version) {#name, name##suffix, version}
#define BY_STREAM(name) {#name, name}, {#name, name##_ptsz, 0, PER_THREAD}
static const struct { const char *name; void *function; int since; uint64_t flags; } forms[] = {
    PLAIN(cuGetProcAddress), SINCE(cuGetProcAddress, _v2, 12000), PLAIN(cuInit), PLAIN(cuDriverGetVersion),
    PLAIN(cuDeviceGetCount), PLAIN(cuDeviceGet), PLAIN(cuLaunchKernel), SINCE(cuDeviceTotalMem, _v2, 3020),
    SINCE(cuMemGetInfo, _v2, 3020), PLAIN(cuCtxSetCurrent), SINCE(cuCtxCreate, _v2, 3020),
    SINCE(cuCtxCreate, _v3, 11040), SINCE(cuCtxCreate, _v4, 12050), SINCE(cuCtxDestroy, _v2, 4000),
    PLAIN(cuDevicePrimaryCtxRetain), SINCE(cuDevicePrimaryCtxRelease, _v2, 11000),
    SINCE(cuDevicePrimaryCtxReset, _v2, 11000), SINCE(cuMemAlloc, _v2, 3020), PLAIN(cuMemAllocManaged),
    SINCE(cuMemFree, _v2, 3020), SINCE(cuMemAllocPitch, _v2, 3020), SINCE(cuArray3DCreate, _v2, 3020),
    SINCE(cuArrayCreate, _v2, 3020), PLAIN(cuMipmappedArrayCreate), PLAIN(cuArrayDestroy),
    PLAIN(cuMipmappedArrayDestroy), PLAIN(cuMemCreate), PLAIN(cuMemRelease), PLAIN(cuMemMap), PLAIN(cuMemUnmap),
    PLAIN(cuMemRetainAllocationHandle), PLAIN(cuMemPoolCreate), PLAIN(cuMemPoolDestroy), PLAIN(cuMemPoolTrimTo),
    BY_STREAM(cuMemAllocAsync), BY_STREAM(cuMemAllocFromPoolAsync), BY_STREAM(cuMemFreeAsync),
    // A form of a future version, whose arguments the cap cannot know.
    {"cuCtxCreate", cuInit, 99000},
};

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    *function = 0;
    for (unsigned at = 0; at < sizeof forms / sizeof *forms; at++)
        if (!strcmp(forms[at].name, name) && forms[at].since <= version && (!forms[at].flags || flags == PER_THREAD)) *function = forms[at].function;
    return OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *outcome) {
    cuGetProcAddress(name, function, version, flags);
    if (outcome) *outcome = !*function;
    return OK;
}
