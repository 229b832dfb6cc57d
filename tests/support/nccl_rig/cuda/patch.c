/* libnccl links the CUDA runtime statically, so LD_PRELOAD cannot replace it. Its symbol table still names each cuda*
 * function, and this file overwrites their entries with jumps, in this process's memory only. x86-64. */
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fatal.h"
#include "imports.h"
#include "kernel.h"
#include "launch.h"
#include "polite.h"
#include "runtime.h"

struct symbol_table {
    const Elf64_Sym *symbols;
    size_t count;
    const char *names;
};

struct __attribute__((packed)) jump {
    uint8_t load_rax[2];
    const void *target;
    uint8_t jump_to_rax[2];
};

struct __attribute__((packed)) jump_with_argument {
    uint8_t load_rdi[2];
    const void *argument;
    struct jump jump;
};

/* The loader does not map the full symbol table. The file stays mapped, as the patched code points at names in it. */
static struct symbol_table map_symbol_table(const char *path) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0 || fstat(file, &status) != 0) FATAL("cannot open %s: %s", path, strerror(errno));
    const char *image = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (image == MAP_FAILED) FATAL("cannot map %s: %s", path, strerror(errno));
    close(file);

    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (section->sh_type != SHT_SYMTAB) continue;
        return (struct symbol_table){
            .symbols = (const Elf64_Sym *)(image + section->sh_offset),
            .count = section->sh_size / sizeof(Elf64_Sym),
            .names = image + sections[section->sh_link].sh_offset,
        };
    }
    FATAL("%s is stripped; use the library from the PyPI wheel", path);
}

static bool has_symbol(const struct symbol_table *table, const char *name) {
    for (size_t i = 0; i < table->count; i++)
        if (strcmp(table->names + table->symbols[i].st_name, name) == 0) return true;
    return false;
}

static void overwrite(char *code, const void *replacement, size_t bytes) {
    char *page = code - (uintptr_t)code % (uintptr_t)getpagesize();
    size_t span = (size_t)(code - page) + bytes;
    if (mprotect(page, span, PROT_READ | PROT_WRITE) != 0) FATAL("cannot write to libnccl's code: %s", strerror(errno));
    memcpy(code, replacement, bytes);
    if (mprotect(page, span, PROT_READ | PROT_EXEC) != 0) FATAL("cannot run patched code: %s", strerror(errno));
}

static struct jump jump_to(const void *target) { return (struct jump){{0x48, 0xb8}, target, {0xff, 0xe0}}; }

static void redirect(char *function, size_t function_bytes, const char *name, bool is_cuda_12) {
    /* Anything shorter is one of NCCL's own stubs, which only return an error. */
    if (function_bytes < sizeof(struct jump_with_argument)) return;
    void *stand_in = runtime_find(name, is_cuda_12);
    if (stand_in) {
        struct jump code = jump_to(stand_in);
        overwrite(function, &code, sizeof code);
    } else {
        struct jump_with_argument code = {{0x48, 0xbf}, name, jump_to(runtime_reject)};
        overwrite(function, &code, sizeof code);
    }
}

/* Call once, with libnccl's dlopen handle, before any NCCL function that touches CUDA. */
EXPORTED void standin_install(void *libnccl, int64_t gpu_clock_offset_ns) {
    struct link_map *library;
    if (dlinfo(libnccl, RTLD_DI_LINKMAP, &library) != 0) FATAL("%s", dlerror());

    struct symbol_table table = map_symbol_table(library->l_name);
    bool is_cuda_12 = has_symbol(&table, "cudaGetDeviceProperties_v2");
    const int32_t *function_ids = NULL;
    for (const Elf64_Sym *symbol = table.symbols; symbol < table.symbols + table.count; symbol++) {
        const char *name = table.names + symbol->st_name;
        void *address = (void *)(library->l_addr + symbol->st_value);
        if (symbol->st_shndx == SHN_UNDEF) continue;
        if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && strncmp(name, "cuda", 4) == 0)
            redirect(address, symbol->st_size, name, is_cuda_12);
        else if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && strstr(name, "oneRankReduce"))
            launch_name_kernel(address, name);
        else if (strcmp(name, "ncclDevFuncRowToId") == 0)
            function_ids = address;
    }
    if (!function_ids) FATAL("%s has no ncclDevFuncRowToId", library->l_name);
    kernel_configure(function_ids, gpu_clock_offset_ns);
    redirect_import(libnccl, "recv", polite_recv);
}
