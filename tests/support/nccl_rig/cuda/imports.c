#include "imports.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include "fatal.h"

void redirect_import(void *handle, const char *name, const void *replacement) {
    struct link_map *library;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &library) != 0) FATAL("%s", dlerror());
    uintptr_t dynamic[DT_NUM] = {0};
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag < DT_NUM) dynamic[entry->d_tag] = entry->d_un.d_ptr;

    /* glibc has already turned these offsets into addresses. */
    const Elf64_Rela *imports = (const Elf64_Rela *)dynamic[DT_JMPREL];
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic[DT_SYMTAB];
    const char *names = (const char *)dynamic[DT_STRTAB];
    for (size_t i = 0; i < dynamic[DT_PLTRELSZ] / sizeof *imports; i++) {
        if (strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, name) != 0) continue;
        /* Writable, because the wheels are linked for lazy binding. */
        *(const void **)(library->l_addr + imports[i].r_offset) = replacement;
        return;
    }
    FATAL("%s does not import %s", library->l_name, name);
}
