/* The life of the ring file: made once, never unmapped, and left behind as evidence unless NCCL needs its room. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "nccl_plugin.h"

struct ring *_Atomic the_ring;
uint32_t log_mask;
static atomic_bool forked;
static bool tried;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
/* The only descriptor, ever: closing any would drop the lock that tells the agent that we live. */
static int descriptor = -1;
static char path[PATH_MAX];

static void leave_ring_to_parent(void) {
  forked = true;
  STORE(the_ring, NULL);
  if (descriptor >= 0) close(descriptor);
  descriptor = -1;
}

/* Root's rank, as in a container, may write in the closed directory of a user's `ccld run`, which must read the ring.
 * The directory then keeps other users out. */
static mode_t mode_in(const char *directory) {
  struct stat place;
  if (!strstr(directory, "/" PRIVATE_PREFIX)) return 0600; /* anybody may have made the usual directory first */
  bool anothers = !status_of(AT_FDCWD, directory, &place) && S_ISDIR(place.st_mode) && place.st_uid != geteuid();
  return anothers && !(place.st_mode & (S_IRWXG | S_IRWXO)) ? 0644 : 0600;
}

/* Returns 0, an errno value or SHARE_USED_UP. */
static int map_locked(const char *directory, const struct statvfs *space, struct ring **ring) {
  struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  size_t bytes = RING_BYTES(log_mask + 1);
  if (fcntl(descriptor, F_SETLK, &lock) || fchmod(descriptor, mode_in(directory))) return errno;
  if (ftruncate(descriptor, (off_t)bytes)) return errno;
  int error = make_room(directory, descriptor, space);
  if (error) return error;
  /* Reserve every page now: touching a hole in a full tmpfs raises SIGBUS. */
  do error = posix_fallocate(descriptor, 0, (off_t)bytes);
  while (error == EINTR);
  if (error) return error;
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
  if (memory == MAP_FAILED) return errno;
  madvise(memory, bytes, MADV_DONTFORK);
  *ring = memory;
  return 0;
}

static int create(const char *directory, struct ring **ring) {
  if (!mkdir(directory, 0700)) chmod(directory, 01777);
  else if (errno != EEXIST) return errno;
  struct statvfs space;
  struct rlimit limit;
  if (statvfs(directory, &space)) return errno;
  log_mask = records_that_fit(&space) - 1;
  /* Growing a file past this limit raises SIGXFSZ, which would end the job. */
  if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < RING_BYTES(log_mask + 1)) return EFBIG;
  /* Containers share pids, and so may share all of the name but the random part. */
  if (snprintf(path, sizeof path, "%s/%d-XXXXXX.ring", directory, getpid()) >= PATH_MAX) return ENAMETOOLONG;
  descriptor = mkostemps(path, strlen(".ring"), O_CLOEXEC);
  if (descriptor < 0) return errno;
  int error = map_locked(directory, &space, ring);
  if (error) {
    unlink(path);
    close(descriptor);
    descriptor = -1;
  }
  return error;
}

static void identify(struct header *header, enum identity_source source, int rank, int world_size,
                     const char *rendezvous) {
  /* NCCL knows only a communicator's numbering, so it speaks only where nobody else has. */
  if (source == IDENTITY_NCCL && header->identity_source != IDENTITY_NONE) return;
  atomic_fetch_add(&header->identity_generation, 1);
  header->identity_source = source;
  header->rank = rank;
  header->world_size = world_size;
  snprintf(header->rendezvous, sizeof header->rendezvous, "%s", rendezvous);
  atomic_fetch_add(&header->identity_generation, 1);
}

static struct ring *first_open(void) {
  struct ring *ring = NULL;
  enum detail detail = chosen_detail();
  if (detail == DETAIL_OFF) return NULL;
  int error = pthread_atfork(NULL, NULL, leave_ring_to_parent);
  if (!error) error = create(ring_directory(), &ring);
  if (error == SHARE_USED_UP)
    warn_once("rings have used up their share of the file system of %s, so some ranks run unwatched. Enlarge it, or "
              "set CCLD_RING_DIR to a larger directory in memory.", ring_directory());
  else if (error)
    warn_once("cannot make a ring in %s (%s), so this job runs unwatched. Set CCLD_RING_DIR to a writable directory "
              "in memory.", ring_directory(), strerror(error));
  if (error) {
    mark_as_unwatched(); /* or it would look like a rank that never joined */
    return NULL;
  }
  ring->header.log_records = log_mask + 1;
  ring->header.version = ring->header.log_records == RING_RECORDS ? RING_VERSION : SHORT_RING_VERSION;
  ring->header.detail = detail;
  if (is_in_side_world()) STORE(ring->header.notes, NOTE_SIDE_WORLD);
  describe_process(&ring->header);
  return ring;
}

struct ring *ring_open(enum identity_source source, int rank, int world_size, const char *rendezvous) {
  if (forked) return NULL;
  int callers_errno = errno;
  pthread_mutex_lock(&opening);
  bool first = !tried;
  tried = true;
  struct ring *ring = first ? first_open() : LOAD(the_ring);
  if (ring) identify(&ring->header, source, rank, world_size, rendezvous);
  if (ring && first) {
    STORE(ring->header.magic, RING_MAGIC);
    STORE(the_ring, ring);
    warn_if_unwatched(&ring->header);
  }
  pthread_mutex_unlock(&opening);
  errno = callers_errno;
  return ring;
}

bool ring_give_back(uint64_t device) {
  pthread_mutex_lock(&opening);
  struct ring *ring = LOAD(the_ring);
  /* Other threads may be writing, so the addresses stay valid. The descriptor stays too, or we would seem to have died. */
  bool given = ring && device_of(descriptor, "") == device &&
               mmap(ring, RING_BYTES(log_mask + 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                    0) != MAP_FAILED;
  if (given) {
    STORE(the_ring, NULL);
    mark_as_unwatched();
    remove_dead_rings(ring_directory(), descriptor);
    unlink(path);
    given = !ftruncate(descriptor, 0);
  }
  pthread_mutex_unlock(&opening);
  return given;
}

void note_exit(struct ring *ring) {
  struct sigaction action;
  bool handled = !sigaction(SIGTERM, NULL, &action) && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
  uint32_t none = ENDING_NONE;
  atomic_compare_exchange_strong(&ring->header.ending, &none, handled ? ENDING_EXIT_WITH_HANDLER : ENDING_EXIT);
}

__attribute__((destructor)) static void at_exit(void) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  note_exit(ring);
  warn_if_unwatched(&ring->header);
}
