/* What the probe learns from its process and node, and the one warning that it may print there. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <linux/memfd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "nccl_plugin.h"

#define LONGEST_VALUE 200
#define DIGEST_MARK "sha256:"
#define DEFAULT_RING_DIRECTORY "/dev/shm/ccld"

/* The agent works out the job and the rank from these. Nothing else leaves the process: it may hold secrets. */
static const char *const COPIED[] = {
    "CCLD_JOB", "CCLD_HANG_AFTER", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_NAME", "SLURM_RESTART_COUNT", "SLURM_PROCID",
    "SLURM_NTASKS", "PBS_JOBID", "LSB_JOBID", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE",
    "PMIX_NAMESPACE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
};

static const char *setting(const char *name) {
  const char *value = getenv(name);
  return value ? value : "";
}

const char *ring_directory(void) {
  return *setting("CCLD_RING_DIR") ? setting("CCLD_RING_DIR") : DEFAULT_RING_DIRECTORY;
}

/* The call is made by its number, since a new glibc's fstatat does not exist in an old one. */
int status_of(int directory, const char *path, struct stat *status) {
  return (int)syscall(SYS_newfstatat, directory, path, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
}

/* -1 if there is no such file. */
static int64_t owner_of(const char *path) {
  struct stat status;
  return status_of(AT_FDCWD, path, &status) ? -1 : (int64_t)status.st_uid;
}

/* Every user can write in a ring directory, and must not be able to blind the others' jobs. In a user namespace root
 * goes by another number, the one that owns /dev/null. */
static bool holds_switch(const char *directory) {
  char path[PATH_MAX];
  int64_t owner = snprintf(path, sizeof path, "%s/off", directory) < PATH_MAX ? owner_of(path) : -1;
  return owner >= 0 && (!owner || owner == geteuid() || owner == owner_of("/dev/null"));
}

uint64_t device_of(int file, const char *path) {
  struct stat status;
  return syscall(SYS_newfstatat, file, path, &status, AT_EMPTY_PATH) ? 0 : status.st_dev;
}

/* The agent looks for this empty file. */
void mark_as_unwatched(void) {
  static atomic_bool marked;
  if (!atomic_exchange(&marked, true)) syscall(SYS_memfd_create, "ccld-off", MFD_CLOEXEC);
}

/* The hook asks this too, before it touches torch. agent/ring/location.py has the same list. */
EXPORT int ccld_switched_off(void) {
  if (!holds_switch("/etc/ccld") && !holds_switch(DEFAULT_RING_DIRECTORY) && !holds_switch(ring_directory())) return 0;
  mark_as_unwatched();
  return 1;
}

enum detail chosen_detail(void) {
  static const char *const names[] = {"off", "calls", "kernels", "links", "auto"};
  if (ccld_switched_off()) return DETAIL_OFF;
  const char *asked = setting("CCLD_DETAIL");
  for (enum detail detail = DETAIL_OFF; detail <= DETAIL_AUTO; detail++)
    if (!strcasecmp(asked, names[detail])) return detail;
  if (*asked) warn_once("CCLD_DETAIL must be auto, off, calls, kernels or links, not '%.40s'. Using auto.", asked);
  return DETAIL_AUTO;
}

static int has_name(struct dl_phdr_info *library, size_t size, void *name_begins) {
  (void)size;
  const char *slash = strrchr(library->dlpi_name, '/');
  return !strncmp(slash ? slash + 1 : library->dlpi_name, name_begins, strlen(name_begins));
}

bool library_is_loaded(const char *name_begins) { return dl_iterate_phdr(has_name, (void *)name_begins); }

static size_t read_small_file(const char *path, char *text, size_t size) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  ssize_t length = file < 0 ? 0 : read(file, text, size - 1);
  if (file >= 0) close(file);
  if (length < 0) length = 0;
  text[length] = 0;
  return (size_t)length;
}

/* Not strtoull, and below not stat: a new glibc renames both, and the library must load in an older container. */
static uint64_t number_at(const char *digit) {
  uint64_t number = 0;
  for (; *digit >= '0' && *digit <= '9'; digit++) number = number * 10 + (uint64_t)(*digit - '0');
  return number;
}

static uint64_t number_after(const char *separator) { return separator ? number_at(separator + 1) : 0; }

uint64_t counted_setting(const char *name) { return number_at(setting(name)); }

static uint64_t start_ticks(void) {
  char stat[1024];
  read_small_file("/proc/self/stat", stat, sizeof stat);
  /* The start time is field 22. Field 2, the name, may hold spaces and brackets. */
  const char *field = strrchr(stat, ')');
  for (int number = 2; field && number < 22; number++) field = strchr(field + 1, ' ');
  return number_after(field);
}

time_t process_began_s(void) {
  struct timespec since_boot;
  clock_gettime(CLOCK_BOOTTIME, &since_boot);
  return time(NULL) - since_boot.tv_sec + (time_t)(start_ticks() / (uint64_t)sysconf(_SC_CLK_TCK)) - 1;
}

/* A namespace's link reads as in pid:[4026531836]. */
static uint64_t namespace_inode(const char *path) {
  char link[64] = "";
  return readlink(path, link, sizeof link - 1) < 0 ? 0 : number_after(strchr(link, '['));
}

/* The first argument that names a Python script, else the program's own name. */
static const char *program_name(char *arguments, size_t size) {
  size_t length = read_small_file("/proc/self/cmdline", arguments, size);
  for (const char *argument = arguments; argument < arguments + length; argument += strlen(argument) + 1) {
    const char *suffix = strrchr(argument, '.'), *slash = strrchr(argument, '/');
    if (suffix && !strcmp(suffix, ".py")) return slash ? slash + 1 : argument;
  }
  return program_invocation_short_name;
}

static size_t append_setting(struct header *header, size_t used, const char *name, const char *value) {
  size_t room = sizeof header->environment - used;
  if (!*value || room < strlen(name) + strnlen(value, LONGEST_VALUE) + 2) return used;
  return used + (size_t)snprintf(header->environment + used, room, "%s=%.*s", name, LONGEST_VALUE, value) + 1;
}

/* The token reads the run's report and stops its job, so the ring gets only its digest: see ccld_proto/runs.py. */
static size_t append_run(struct header *header, size_t used) {
  char digest[sizeof DIGEST_MARK + SHA256_HEX_BYTES] = DIGEST_MARK;
  if (!*setting("CCLD_RUN")) return used;
  sha256_hex(setting("CCLD_RUN"), digest + strlen(DIGEST_MARK));
  return append_setting(header, used, "CCLD_RUN", digest);
}

static char ray_run[NAME_BYTES];

/* The hook calls this before it opens the ring. */
EXPORT void ccld_ray_run(const char *id) { snprintf(ray_run, sizeof ray_run, "%s", id); }

void describe_process(struct header *header) {
  char arguments[2048];
  struct timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  header->opened_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
  header->pid = (uint64_t)getpid();
  header->pid_namespace = namespace_inode("/proc/self/ns/pid");
  header->net_namespace = namespace_inode("/proc/self/ns/net");
  header->start_ticks = start_ticks();
  size_t used = append_setting(header, 0, "program", program_name(arguments, sizeof arguments));
  used = append_run(header, used);
  used = append_setting(header, used, "ray_run", ray_run);
  for (size_t i = 0; i < sizeof COPIED / sizeof *COPIED; i++)
    used = append_setting(header, used, COPIED[i], setting(COPIED[i]));
}

/* The ring directory may be the very thing that is broken, so ranks agree on who warns by racing for a name in the
 * abstract socket namespace. Nothing listens there, and the name goes with the process. */
static bool first_to_warn(void) {
  static const char *const shared_by_job[] = {"CCLD_JOB", "CCLD_RING_DIR", "MASTER_PORT", "SLURM_JOB_ID"};
  uint64_t job = mix(0, (uint64_t)getppid());
  for (size_t i = 0; i < sizeof shared_by_job / sizeof *shared_by_job; i++)
    for (const char *letter = setting(shared_by_job[i]); *letter; letter++) job = mix(job, (uint64_t)*letter);
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "ccld-warned-%llx", (unsigned long long)job);
  int token = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (token < 0 || !bind(token, (struct sockaddr *)&address, sizeof address)) return true;
  bool taken = errno == EADDRINUSE;
  close(token);
  return !taken;
}

void warn_once(const char *format, ...) {
  static atomic_bool warned;
  if (atomic_exchange(&warned, true) || !first_to_warn()) return;
  char line[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  for (char *letter = line; *letter; letter++)
    if ((unsigned char)*letter < ' ') *letter = '?';
  fprintf(stderr, "ccld: warning: %s\n", line);
}

void warn_if_unwatched(const struct header *header) {
  /* `ccld run` speaks for its own job. Ranks exit at different times, so only rank 0 speaks for the others. */
  if (*setting("CCLD_RUN") || header->rank != 0) return;
  int directory = open(ring_directory(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (directory < 0) return;
  bool unserved = !flock(directory, LOCK_SH | LOCK_NB);
  close(directory);
  if (unserved)
    warn_once("no agent is reading %s, so this job is not being watched. Start `ccld agent` on this node.",
              ring_directory());
}
