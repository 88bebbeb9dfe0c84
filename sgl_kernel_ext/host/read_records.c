// Reads records, each a few rectangles of some files, into a buffer. A GPU stream waits for it, so it calls neither
// CUDA nor Python. A record takes milliseconds, so threads are simply started for each round.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
  PIECES = 8,    // of each rectangle, so that one record keeps a drive's queue full
  THREADS = 16,  // which mostly sleep
  BYTES_PER_THREAD = 1 << 20,
  CHANGED = -1,  // beside the values of errno
};

typedef struct {
  int64_t descriptor, size, modified_ns;
  _Atomic int64_t error;
} File;

// The same in every record.
typedef struct {
  int64_t rows, width, pitch;  // the last in the file
  int64_t at;                  // in the record, where its rows are adjacent
} Rectangle;

typedef struct {
  int64_t file, offset;
} Origin;

typedef struct {
  File* files;
  const Rectangle* rectangles;
  const Origin* origins;  // [records, rectangles]
  int64_t rectangle_count;
  const int32_t* wanted;  // records, until a negative one
  uint8_t* out;           // two halves, which rounds use in turn
  int64_t record_bytes, round_size;
} Reader;

typedef struct {
  const Reader* reader;
  const int32_t* wanted;
  uint8_t* out;
  int64_t pieces;
  _Atomic int64_t next, failures;
} Round;

static int read_fully(const File* file, uint8_t* to, int64_t size, int64_t offset) {
  while (size > 0) {
    const ssize_t count = pread(file->descriptor, to, size, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count ? errno : CHANGED;
    to += count, offset += count, size -= count;
  }
  struct stat status;  // a write changes the time before the contents
  if (fstat(file->descriptor, &status)) return errno;
  const int64_t modified_ns = status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
  return status.st_size == file->size && modified_ns == file->modified_ns ? 0 : CHANGED;
}

// A rank's share of the columns is strips too short for a system call each.
static int read_rows(const File* file, const Rectangle* shape, int64_t rows, uint8_t* to, int64_t offset) {
  if (shape->width == shape->pitch) return read_fully(file, to, rows * shape->width, offset);
  const int64_t size = (rows - 1) * shape->pitch + shape->width;
  uint8_t* whole = malloc(size);
  const int error = whole ? read_fully(file, whole, size, offset) : ENOMEM;
  for (int64_t row = 0; row < rows && !error; row++)
    memcpy(to + row * shape->width, whole + row * shape->pitch, shape->width);
  free(whole);
  return error;
}

static void* read_pieces(void* shared) {
  Round* round = shared;
  const Reader* reader = round->reader;
  for (int64_t piece; (piece = round->next++) < round->pieces;) {
    const int64_t index = piece / PIECES % reader->rectangle_count, record = piece / PIECES / reader->rectangle_count;
    const Rectangle* shape = &reader->rectangles[index];
    const Origin* origin = &reader->origins[round->wanted[record] * reader->rectangle_count + index];
    const int64_t first = shape->rows * (piece % PIECES) / PIECES, end = shape->rows * (piece % PIECES + 1) / PIECES;
    uint8_t* to = round->out + record * reader->record_bytes + shape->at + first * shape->width;
    File* file = &reader->files[origin->file];
    const int error = first < end ? read_rows(file, shape, end - first, to, origin->offset + first * shape->pitch) : 0;
    if (error) file->error = error, round->failures++;
  }
  return NULL;
}

// Reads the round that ends at `wanted[end]`. If any of it fails, all of it becomes 0xFF, which as a scale is NaN: so
// no rank can make a token of it before the error is reported.
void read_round(const Reader* reader, int32_t end) {
  const int64_t index = (end - 1) / reader->round_size, first = index * reader->round_size;
  int64_t count = 0;
  while (first + count < end && reader->wanted[first + count] >= 0) count++;
  uint8_t* out = reader->out + index % 2 * reader->round_size * reader->record_bytes;
  Round round = {reader, reader->wanted + first, out, count * reader->rectangle_count * PIECES};
  pthread_t helpers[THREADS - 1];
  int started = 0;
  while (started < THREADS - 1 && started < count * reader->record_bytes / BYTES_PER_THREAD &&
         !pthread_create(&helpers[started], NULL, read_pieces, &round))
    started++;
  read_pieces(&round);
  while (started > 0) pthread_join(helpers[--started], NULL);
  if (round.failures) memset(out, 0xFF, count * reader->record_bytes);
}
