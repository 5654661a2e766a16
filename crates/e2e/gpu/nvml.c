// As much of NVML as the agent calls, for tests. It reads its state from files in $NVML_STATE:
//   xid-N       "XID [GPU-INSTANCE]" for card N, which is delivered once
//   use-N       "PID MIB" for the one process that computes on card N; draw-N, for one that draws
//   ecc-N, lost-N, hot-N   that card has failed, or is slowed
//   recovery-N  the card's recovery action, which the driver has only if `recovery` exists
//   mig         the last card is split in two       hang     counting the cards waits until it is gone
//   unified     one card, with no memory of its own  uuids    ids have the form of real ones
//   limits      the driver can limit a cgroup, and adds "CARD CGROUP SOFT HARD" here for each limit
//   single      there is one card                    minors   cards have device files
// Without the variable, the files are in the node's /run/nvml, as the operator's agent sees that.
// The file `open` exists from nvmlInit to nvmlShutdown.
//
// There are nine cards. Of the first eight, those four apart are linked, and each half has a NUMA node.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };
enum { CARDS = 9, INSTANCE = 100 };
// A card's number plus one, or an instance's plus INSTANCE.
typedef intptr_t Device;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; } Pci;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
typedef struct { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Device device; uint64_t type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned id, scope; int64_t time, latency; int type, status; uint64_t value; } Field;
typedef struct { const char *cgroup; unsigned long long soft, hard, used; } Limits;

static const char *path(const char *name, Device device) {
    static char text[4096];
    snprintf(text, sizeof text, device ? "%s/%s-%d" : "%s/%s", getenv("NVML_STATE") ?: "/host/run/nvml", name, (int)device - 1);
    return text;
}

static int has(const char *name, Device device) { return access(path(name, device), F_OK) == 0; }

static int numbers(const char *name, Device device, unsigned *first, unsigned *second) {
    FILE *file = fopen(path(name, device), "r");
    int count = file ? fscanf(file, "%u %u", first, second) : 0;
    if (file) fclose(file);
    return count > 0;
}

static int pci(Device device, Pci *info) {
    *info = (Pci){.domain = 0xbe27, .bus = device};
    snprintf(info->address, sizeof info->address, "0000BE27:%02X:00.0", (unsigned)device);
    return OK;
}

int nvmlInit_v2(void) { return close(creat(path("open", 0), 0666)), OK; }
int nvmlShutdown(void) { return unlink(path("open", 0)), OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "0.stand-in"), OK; }
int nvmlDeviceGetIndex(Device device, unsigned *index) { return *index = device - 1, OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, uint64_t *reasons) { return *reasons = has("hot", device) ? 0x40 : 0, OK; }
int nvmlDeviceGetGpuInstanceId(Device instance, unsigned *id) { return *id = instance - INSTANCE + 1, OK; }
int nvmlDeviceGetComputeInstanceId(Device instance, unsigned *id) { return *id = 0, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, Device *device) { return *device = at + 1, has("lost", at + 1) ? LOST : OK; }
int nvmlDeviceGetPciInfo_v3(Device device, Pci *info) { return pci(device, info); }
int nvmlDeviceGetNumaNodeId(Device device, unsigned *node) { return *node = device > 4, OK; }
int nvmlDeviceGetUtilizationRates(Device device, unsigned *rates) { return rates[0] = has("use", device) ? 90 : 0, OK; }
int nvmlDeviceGetTotalEccErrors(Device device, int kind, int counter, uint64_t *count) { return *count = has("ecc", device), OK; }
int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned at, Device *instance) { return *instance = INSTANCE + at, at < 2 ? OK : NOT_FOUND; }
int nvmlDeviceGetMigMode(Device device, unsigned *now, unsigned *next) { return *now = *next = device == CARDS && has("mig", 0), OK; }
int nvmlDeviceGetNvLinkState(Device device, unsigned link, int *is_active) { return *is_active = 1, link < 2 && device < CARDS ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, Pci *info) { return pci((device + 3) % 8 + 1, info); }
int nvmlEventSetCreate(Device **set) { return *set = calloc(1, sizeof **set), OK; }
int nvmlEventSetFree(Device *set) { return free(set), OK; }
int nvmlDeviceRegisterEvents(Device device, uint64_t types, Device *set) { return *set = device, OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    while (has("hang", 0)) usleep(50000);
    return *count = has("unified", 0) || has("single", 0) ? 1 : CARDS, OK;
}

int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    if (device >= INSTANCE) snprintf(text, size, "MIG-%d", (int)device - INSTANCE);
    else if (has("uuids", 0)) snprintf(text, size, "GPU-00000000-0000-0000-0000-%012d", (int)device);
    else snprintf(text, size, "GPU-%d", (int)device - 1);
    return OK;
}

int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    snprintf(text, size, "NVIDIA A100-SXM4-40GB%s", device >= INSTANCE ? " MIG 3g.20gb" : "");
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, Memory *memory) {
    unsigned pid, mib = 0;
    numbers("use", device, &pid, &mib);
    memory->total = (device >= INSTANCE ? 20096ULL : 40960ULL) << 20;
    memory->used = (uint64_t)mib << 20;
    memory->free = memory->total - memory->used;
    return has("lost", device) ? LOST : has("unified", 0) ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo(Device device, uint64_t total_free_used[3]) {
    Memory memory;
    int status = nvmlDeviceGetMemoryInfo_v2(device, &memory);
    memcpy(total_free_used, (uint64_t[]){memory.total, memory.free, memory.used}, 3 * sizeof(uint64_t));
    return status;
}

// As on real machines, minors are not in the order of the indices. Without `minors` they are not
// given, so that a test's agent fences nothing.
int nvmlDeviceGetMinorNumber(Device device, unsigned *minor) { return *minor = CARDS - device, has("minors", 0) ? OK : NOT_SUPPORTED; }

int nvmlDeviceGetFieldValues(Device device, int count, Field *field) {
    unsigned action = 0, unused;
    numbers("recovery", device, &action, &unused);
    field->type = 1, field->value = action;
    return field->status = field->id == 230 && has("recovery", 0) ? OK : NOT_SUPPORTED, OK;
}

static uint64_t last_hard_limit;

int nvmlDeviceSetMemoryLimits_v1(Device device, Limits *limits) {
    FILE *file = has("limits", 0) ? fopen(path("limits", 0), "a") : 0;
    if (!file) return NOT_SUPPORTED;
    fprintf(file, "%d %s %llu %llu\n", (int)device - 1, limits->cgroup, limits->soft, limits->hard);
    return last_hard_limit = limits->hard, fclose(file), OK;
}

int nvmlDeviceGetMemoryLimits_v1(Device device, Limits *limits) { return limits->hard = last_hard_limit, OK; }

static int list(const char *name, Device device, unsigned *count, Process *processes) {
    unsigned pid, mib = 0, room = *count;
    *count = numbers(name, device, &pid, &mib);
    if (*count > room) return TOO_SMALL;
    if (*count) *processes = (Process){pid, (uint64_t)mib << 20, -1, -1};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) { return list("use", device, count, processes); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) { return list("draw", device, count, processes); }

int nvmlEventSetWait_v2(Device *set, Event *event, unsigned milliseconds) {
    unsigned xid, gpu_instance = -1;
    if (!numbers("xid", *set, &xid, &gpu_instance)) return TIMEOUT;
    unlink(path("xid", *set));
    *event = (Event){*set, 8, xid, gpu_instance, -1};
    return OK;
}
