// A double of libnvidia-ml.so.1, for machines with no GPU.
//
// It reports the GPUs in a text file, which it reads at every call so that a test can change them
// under a running process. The file is the one that NVML_DOUBLE_CONFIG names, or else `nvml.conf`
// beside this library. While there is no such file, the driver is "not loaded". A line is one GPU:
//
//     <ok|lost> <uuid> <total bytes> <used bytes> <major>.<minor> <product name>

#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    ARGUMENT_VERSION_MISMATCH = 25,
    UNKNOWN = 999,
} Status;

// A GPU's index plus one, so that no handle is null.
typedef uintptr_t Handle;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;

typedef struct {
    char state[8], uuid[96], product[96];
    unsigned long long total_bytes, used_bytes;
    int major, minor;
} Gpu;

enum { MAX_GPUS = 64 };

typedef struct {
    unsigned count;
    Gpu gpus[MAX_GPUS];
} Machine;

static FILE *open_config(void) {
    const char *named = getenv("NVML_DOUBLE_CONFIG");
    if (named) return fopen(named, "re");

    Dl_info library;
    if (!dladdr((void *)open_config, &library)) return NULL;
    const char *slash = strrchr(library.dli_fname, '/');
    int folder_length = slash ? (int)(slash - library.dli_fname) + 1 : 0;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*snvml.conf", folder_length, library.dli_fname);
    return fopen(path, "re");
}

static Status read_machine(Machine *machine) {
    FILE *config = open_config();
    if (!config) return DRIVER_NOT_LOADED;

    Status status = SUCCESS;
    char line[512];
    machine->count = 0;
    while (fgets(line, sizeof line, config)) {
        if (line[strspn(line, " \t\r\n")] == '\0') continue;
        Gpu gpu;
        int fields = sscanf(line, "%7s %95s %llu %llu %d.%d %95[^\r\n]", gpu.state, gpu.uuid,
                            &gpu.total_bytes, &gpu.used_bytes, &gpu.major, &gpu.minor, gpu.product);
        if (fields != 7 || machine->count == MAX_GPUS) {
            fprintf(stderr, "NVML double: cannot use this line: %s\n", line);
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
    if (handle == 0 || handle > machine.count) return INVALID_ARGUMENT;
    *gpu = machine.gpus[handle - 1];
    return strcmp(gpu->state, "lost") == 0 ? GPU_IS_LOST : SUCCESS;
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
    Gpu gpu;
    *handle = (Handle)index + 1;
    return read_gpu(*handle, &gpu);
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

EXPORT Status nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    if (memory->version != (sizeof *memory | 2u << 24)) return ARGUMENT_VERSION_MISMATCH;
    Gpu gpu;
    Status status = read_gpu(handle, &gpu);
    if (status != SUCCESS) return status;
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
