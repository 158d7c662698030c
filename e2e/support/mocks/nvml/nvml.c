// A mock of libnvidia-ml.so.1, for machines with no GPU.
//
// It reports the GPUs in a text file, which it reads at every call so that a test can change them
// under a running process. The file is the one that NVML_MOCK_CONFIG names, or else `nvml.conf`
// beside this library. While there is no such file, the driver is "not loaded". Events come from
// the lines that are appended to the file of the same name and `.events`. src/nvml.rs writes both.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT = 10,
    GPU_IS_LOST = 15,
    ARGUMENT_VERSION_MISMATCH = 25,
    UNKNOWN = 999,
} Status;

// A hash of the GPU's UUID, so that it stays with its GPU when indices shift.
typedef uintptr_t Handle;

typedef unsigned long long EventTypes;

typedef struct {
    Handle device;
    EventTypes type;
    unsigned long long data;
    unsigned gpu_instance, compute_instance;
} Event;

typedef struct {
    unsigned field, scope;
    long long timestamp, latency;
    unsigned value_type;
    Status status;
    unsigned long long value;
} FieldValue;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;

// As `Memory` in src/nvml.rs.
enum { DEDICATED, UNIFIED, MIG, FORBIDDEN };

typedef struct {
    char state[8], uuid[96], product[96];
    unsigned long long total_bytes, used_bytes;
    int major, minor;
    unsigned cores;
    // Negative for a GPU with no ECC.
    long long ecc_errors;
    EventTypes event_types;
    // The one field that reads as 1.
    unsigned raised_field;
    unsigned minor_number, memory;
    // 0 for a GPU with no NVLink.
    unsigned nvlink_group;
} Gpu;

enum { MAX_GPUS = 64 };

typedef struct {
    unsigned count;
    Gpu gpus[MAX_GPUS];
} Machine;

typedef struct {
    long events_offset;
    unsigned count;
    struct {
        Handle handle;
        EventTypes types;
    } members[MAX_GPUS];
} EventSet;

static FILE *open_config(const char *suffix) {
    char path[PATH_MAX];
    const char *named = getenv("NVML_MOCK_CONFIG");
    Dl_info library;
    if (named) {
        snprintf(path, sizeof path, "%s%s", named, suffix);
    } else if (dladdr((void *)open_config, &library)) {
        const char *slash = strrchr(library.dli_fname, '/');
        int folder_length = slash ? (int)(slash - library.dli_fname) + 1 : 0;
        snprintf(path, sizeof path, "%.*snvml.conf%s", folder_length, library.dli_fname, suffix);
    } else {
        return NULL;
    }
    return fopen(path, "re");
}

static Handle handle_of(const char *uuid) {
    Handle hash = 1;
    while (*uuid) hash = hash * 31 + *uuid++;
    return hash;
}

static Status read_machine(Machine *machine) {
    FILE *config = open_config("");
    if (!config) return DRIVER_NOT_LOADED;

    Status status = SUCCESS;
    char line[512];
    machine->count = 0;
    while (fgets(line, sizeof line, config)) {
        if (line[strspn(line, " \t\r\n")] == '\0') continue;
        Gpu gpu;
        int fields = sscanf(line, "%7s %95s %llu %llu %d.%d %u %lld %llu %u %u %u %u %95[^\r\n]", gpu.state,
                            gpu.uuid, &gpu.total_bytes, &gpu.used_bytes, &gpu.major, &gpu.minor,
                            &gpu.cores, &gpu.ecc_errors, &gpu.event_types, &gpu.raised_field,
                            &gpu.minor_number, &gpu.memory, &gpu.nvlink_group, gpu.product);
        if (fields != 14 || machine->count == MAX_GPUS) {
            fprintf(stderr, "NVML mock: cannot use this line: %s\n", line);
            status = UNKNOWN;
            break;
        }
        machine->gpus[machine->count++] = gpu;
    }
    fclose(config);
    return status;
}

static Status read_gpu(Handle handle, Gpu *gpu) {
    Machine machine;
    Status status = read_machine(&machine);
    if (status != SUCCESS) return status;
    for (unsigned index = 0; index < machine.count; index++) {
        *gpu = machine.gpus[index];
        if (handle_of(gpu->uuid) != handle) continue;
        return strcmp(gpu->state, "lost") == 0 ? GPU_IS_LOST : SUCCESS;
    }
    return NOT_FOUND;
}

static Status copy_text(const char *text, char *buffer, unsigned size) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(buffer, text);
    return SUCCESS;
}

EXPORT Status nvmlInit_v2(void) {
    Machine machine;
    return read_machine(&machine);
}

EXPORT Status nvmlShutdown(void) { return SUCCESS; }

EXPORT Status nvmlDeviceGetCount_v2(unsigned *count) {
    Machine machine;
    Status status = read_machine(&machine);
    if (status == SUCCESS) *count = machine.count;
    return status;
}

EXPORT Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    Machine machine;
    Status status = read_machine(&machine);
    if (status != SUCCESS) return status;
    if (index >= machine.count) return INVALID_ARGUMENT;
    Gpu gpu;
    return read_gpu(*handle = handle_of(machine.gpus[index].uuid), &gpu);
}

EXPORT Status nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    Gpu gpu;
    return read_gpu(*handle = handle_of(uuid), &gpu);
}

EXPORT Status nvmlDeviceGetUUID(Handle handle, char *buffer, unsigned size) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    return status == SUCCESS ? copy_text(gpu.uuid, buffer, size) : status;
}

EXPORT Status nvmlDeviceGetName(Handle handle, char *buffer, unsigned size) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    return status == SUCCESS ? copy_text(gpu.product, buffer, size) : status;
}

EXPORT Status nvmlDeviceGetMinorNumber(Handle handle, unsigned *number) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status == SUCCESS) *number = gpu.minor_number;
    return status;
}

EXPORT Status nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status != SUCCESS) return status;
    if (gpu.memory == UNIFIED) return NOT_SUPPORTED;
    if (gpu.memory == FORBIDDEN) return NO_PERMISSION;
    *current = *pending = gpu.memory == MIG;
    return SUCCESS;
}

EXPORT Status nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    if (memory->version != (sizeof *memory | 2u << 24)) return ARGUMENT_VERSION_MISMATCH;
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status != SUCCESS) return status;
    if (gpu.memory == UNIFIED) return NOT_SUPPORTED;
    if (gpu.memory == FORBIDDEN) return NO_PERMISSION;
    memory->total = gpu.total_bytes;
    memory->reserved = 0;
    memory->used = gpu.used_bytes;
    memory->free = gpu.total_bytes - gpu.used_bytes;
    return SUCCESS;
}

EXPORT Status nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status != SUCCESS) return status;
    *major = gpu.major;
    *minor = gpu.minor;
    return SUCCESS;
}

EXPORT Status nvmlDeviceGetNumGpuCores(Handle handle, unsigned *cores) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status == SUCCESS) *cores = gpu.cores;
    return status;
}

EXPORT Status nvmlDeviceGetP2PStatus(Handle handle, Handle peer_handle, int capability, int *answer) {
    enum { NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
    if (capability != NVLINK || handle == peer_handle) return INVALID_ARGUMENT;
    Gpu gpu, peer;
    Status status = read_gpu(handle, &gpu);
    if (status == SUCCESS) status = read_gpu(peer_handle, &peer);
    if (status != SUCCESS) return status;
    *answer = gpu.nvlink_group && gpu.nvlink_group == peer.nvlink_group ? P2P_OK : P2P_NOT_SUPPORTED;
    return SUCCESS;
}

EXPORT Status nvmlDeviceGetTotalEccErrors(Handle handle, int type, int counter, unsigned long long *count) {
    enum { UNCORRECTED = 1, VOLATILE = 0 };
    if (type != UNCORRECTED || counter != VOLATILE) return INVALID_ARGUMENT;
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status != SUCCESS) return status;
    if (gpu.ecc_errors < 0) return NOT_SUPPORTED;
    *count = gpu.ecc_errors;
    return SUCCESS;
}

EXPORT Status nvmlDeviceGetFieldValues(Handle handle, int count, FieldValue *values) {
    enum { UNSIGNED_INT = 1 };
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    for (int i = 0; status == SUCCESS && i < count; i++) {
        values[i].status = gpu.ecc_errors < 0 ? NOT_SUPPORTED : SUCCESS;
        values[i].value_type = UNSIGNED_INT;
        values[i].value = values[i].field == gpu.raised_field;
    }
    return status;
}

EXPORT Status nvmlDeviceGetSupportedEventTypes(Handle handle, EventTypes *types) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status == SUCCESS) *types = gpu.event_types;
    return status;
}

// A set hears only of what comes after it.
EXPORT Status nvmlEventSetCreate(EventSet **set) {
    if (!(*set = calloc(1, sizeof **set))) return UNKNOWN;
    FILE *events = open_config(".events");
    if (events) {
        fseek(events, 0, SEEK_END);
        (*set)->events_offset = ftell(events);
        fclose(events);
    }
    return SUCCESS;
}

EXPORT Status nvmlEventSetFree(EventSet *set) {
    free(set);
    return SUCCESS;
}

EXPORT Status nvmlDeviceRegisterEvents(Handle handle, EventTypes types, EventSet *set) {
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status != SUCCESS) return status;
    if (types & ~gpu.event_types) return NOT_SUPPORTED;
    if (set->count == MAX_GPUS) return UNKNOWN;
    set->members[set->count].handle = handle;
    set->members[set->count++].types = types;
    return SUCCESS;
}

static int take_event(EventSet *set, Event *event) {
    FILE *events = open_config(".events");
    if (!events) return 0;
    fseek(events, set->events_offset, SEEK_SET);
    int is_taken = 0;
    char line[256], uuid[96];
    while (!is_taken && fgets(line, sizeof line, events) && strchr(line, '\n')) {
        set->events_offset = ftell(events);
        if (sscanf(line, "%95s %llu %llu", uuid, &event->type, &event->data) != 3) continue;
        event->device = handle_of(uuid);
        for (unsigned i = 0; i < set->count; i++) {
            is_taken |= set->members[i].handle == event->device && set->members[i].types & event->type;
        }
    }
    fclose(events);
    return is_taken;
}

EXPORT Status nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
    enum { POLL_MS = 10, POLLS_PER_LOOK = 20 };
    for (unsigned poll = 0; !take_event(set, event); poll++) {
        Gpu gpu;
        for (unsigned i = 0; poll % POLLS_PER_LOOK == 0 && i < set->count; i++) {
            if (read_gpu(set->members[i].handle, &gpu) == GPU_IS_LOST) return GPU_IS_LOST;
        }
        if (poll * POLL_MS >= timeout_ms) return TIMEOUT;
        usleep(POLL_MS * 1000);
    }
    return SUCCESS;
}
