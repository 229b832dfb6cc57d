/* Keeps rings within a small share of their file system, which NCCL and data loaders need too.
 *
 * The writer does this itself, since there may be no agent. Ranks share no lock, so none can hold up another: each
 * gives its file its size before it counts the others, and takes its pages only afterwards. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "probe.h"

/* agent/ring/space.py has the first four too. */
#define OWN_SHARE 8                      /* one user's rings take at most an eighth */
#define RINGS_IN_SHARE 10                /* a log is shortened until so many rings fit: a node's 8 ranks, and spares */
#define SPARED_BYTES (UINT64_C(16) << 20) /* rings never take the file system's last part */
/* A rank cannot remove other users' dead rings, so those must not use up its share. All users' take at most a quarter. */
#define TOTAL_SHARE 4

/* In a large file system the share is gigabytes of the node's memory. This holds the evidence of about 60 ranks. */
#define MOST_DEAD_BYTES (UINT64_C(128) << 20)
/* Any user can fill a directory with names, which must not delay a job. */
#define MOST_NAMES 16384
#define MOST_DEAD_RINGS 1024
/* An agent that is running has opened every ring that is older than this. */
#define FOUND_WITHIN_S 5

/* The order in which dead rings go. Within each kind, the oldest goes first. */
enum worth { CLEAN_EXIT, OTHER_ENDING, PERHAPS_UNREAD };

struct dead_ring {
  char path[128]; /* from the ring directory */
  uint64_t bytes;
  int64_t made_ns;
  enum worth worth;
};

struct census {
  int directory;
  struct stat own; /* this rank's file */
  uint64_t own_bytes, total_bytes, dead_bytes; /* this user's, all users', and this user's dead rings */
  size_t dead_count;
  struct dead_ring dead[MOST_DEAD_RINGS];
};

/* ramfs, and a tmpfs without a limit, report no blocks. */
static uint64_t bytes_in(const struct statvfs *space, uint64_t blocks) {
  return space->f_blocks ? blocks * space->f_frsize : UINT64_MAX / 2;
}

uint32_t records_that_fit(const struct statvfs *space) {
  uint32_t records = RING_RECORDS;
  while (records > FEWEST_RECORDS && RINGS_IN_SHARE * RING_BYTES(records) > bytes_in(space, space->f_blocks) / OWN_SHARE)
    records /= 2;
  return records;
}

/* A second copy of this library may have a ring in this process, and closing that file would drop its lock. An
 * earlier container's rank may have had this pid, but its ring is older than this process. */
static bool may_be_this_process(const char *name, const struct stat *status) {
  char prefix[16];
  size_t length = (size_t)snprintf(prefix, sizeof prefix, "%d-", getpid());
  return !strncmp(name, prefix, length) && status->st_mtime + 1 >= process_began_s();
}

/* A writer locks its file before it gives it a size. One that was killed soon afterwards has left no magic. */
static bool is_dead_ring(int directory, const char *name, bool *clean) {
  int file = openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return false;
  struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  struct header header;
  bool dead = !fcntl(file, F_GETLK, &lock) && lock.l_type == F_UNLCK &&
              pread(file, &header, sizeof header, 0) == sizeof header && (!header.magic || header.magic == RING_MAGIC);
  close(file);
  *clean = dead && !*header.exception && header.departure != DEPARTURE_LET_DOWN &&
           (header.ending == ENDING_EXIT || header.ending == ENDING_EXIT_WITH_HANDLER || header.departure == DEPARTURE_ORDERLY);
  return dead;
}

static void count_file(struct census *census, int directory, const char *folder, const char *name) {
  const char *suffix = strrchr(name, '.');
  struct stat status;
  if (!suffix || strcmp(suffix, ".ring") || status_of(directory, name, &status) || !S_ISREG(status.st_mode)) return;
  uint64_t bytes = (uint64_t)status.st_size < sizeof(struct ring) ? (uint64_t)status.st_size : sizeof(struct ring);
  census->total_bytes += bytes;
  if (status.st_uid != census->own.st_uid) return;
  census->own_bytes += bytes;
  if (!bytes || status.st_ino == census->own.st_ino || census->dead_count == MOST_DEAD_RINGS) return;
  struct dead_ring *ring = &census->dead[census->dead_count];
  if ((size_t)snprintf(ring->path, sizeof ring->path, "%s/%s", folder, name) >= sizeof ring->path) return;
  bool clean;
  if (may_be_this_process(name, &status) || !is_dead_ring(directory, name, &clean)) return;
  ring->worth = status.st_mtime > census->own.st_mtime - FOUND_WITHIN_S ? PERHAPS_UNREAD : clean ? CLEAN_EXIT : OTHER_ENDING;
  ring->bytes = bytes;
  ring->made_ns = (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000 + (uint64_t)status.st_mtim.tv_nsec);
  census->dead_bytes += bytes;
  census->dead_count++;
}

static DIR *list(int directory, const char *path) {
  int opened = openat(directory, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  DIR *listing = opened < 0 ? NULL : fdopendir(opened);
  if (opened >= 0 && !listing) close(opened);
  return listing;
}

/* Returns 0 or an errno value. */
static int count_folder(struct census *census, const char *folder) {
  DIR *listing = list(census->directory, folder);
  if (!listing) return errno;
  struct dirent *entry;
  for (int names = 0; names < MOST_NAMES && (entry = readdir(listing)); names++)
    count_file(census, dirfd(listing), folder, entry->d_name);
  closedir(listing);
  return 0;
}

/* The default ring directory, and the private one of each `ccld run`, lie side by side. */
static void count_neighbours(struct census *census) {
  struct stat here, there;
  DIR *listing = status_of(census->directory, "", &here) ? NULL : list(census->directory, "..");
  if (!listing) return;
  struct dirent *entry;
  for (int names = 0; names < MOST_NAMES && (entry = readdir(listing)); names++) {
    char folder[sizeof "../" + sizeof entry->d_name];
    if (strcmp(entry->d_name, "ccld") && strncmp(entry->d_name, PRIVATE_PREFIX, strlen(PRIVATE_PREFIX))) continue;
    snprintf(folder, sizeof folder, "../%s", entry->d_name);
    if (!status_of(census->directory, folder, &there) && there.st_dev == here.st_dev && there.st_ino != here.st_ino)
      count_folder(census, folder);
  }
  closedir(listing);
}

static int by_worth(const void *first, const void *second) {
  const struct dead_ring *one = first, *other = second;
  if (one->worth != other->worth) return one->worth < other->worth ? -1 : 1;
  return (one->made_ns > other->made_ns) - (one->made_ns < other->made_ns);
}

static int shortage(const struct census *census, const struct statvfs *space, uint64_t freed) {
  uint64_t capacity = bytes_in(space, space->f_blocks);
  if (bytes_in(space, space->f_bavail) + freed < (uint64_t)census->own.st_size + SPARED_BYTES) return ENOSPC;
  bool fits = census->own_bytes - freed <= capacity / OWN_SHARE && census->total_bytes - freed <= capacity / TOTAL_SHARE;
  return fits ? 0 : SHARE_USED_UP;
}

/* An agent that has a ring open still reads it after this, and then lets its memory go. */
static int remove_dead(struct census *census, const struct statvfs *space) {
  uint64_t freed = 0;
  qsort(census->dead, census->dead_count, sizeof *census->dead, by_worth);
  for (struct dead_ring *ring = census->dead; ring < census->dead + census->dead_count; ring++) {
    if (!shortage(census, space, freed) && census->dead_bytes - freed <= MOST_DEAD_BYTES) break;
    /* A rank that starts beside this one may have been faster. */
    if (!unlinkat(census->directory, ring->path, 0) || errno == ENOENT) freed += ring->bytes;
  }
  return shortage(census, space, freed);
}

int make_room(const char *directory, int file, const struct statvfs *space) {
  struct census *census = calloc(1, sizeof *census);
  if (!census) return ENOMEM;
  census->directory = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
  int error = census->directory < 0 || status_of(file, "", &census->own) ? errno : count_folder(census, ".");
  if (!error) {
    count_neighbours(census);
    error = remove_dead(census, space);
  }
  if (census->directory >= 0) close(census->directory);
  free(census);
  return error;
}

void remove_dead_rings(const char *directory, int file) {
  const struct statvfs full = {.f_blocks = 1, .f_frsize = 1};
  make_room(directory, file, &full);
}
