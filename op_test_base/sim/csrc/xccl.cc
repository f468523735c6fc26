// Collective communication between the processes of one host, through shared memory.
//
// The memory has no name: its maker passes on a process id and a descriptor, and it is gone with the last
// rank, however that ends. Each ordered pair of ranks has a ring buffer in it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <set>

#include "callbacks.h"
#include "messages.h"
#include "plugin.h"
#include "streams.h"

namespace {

struct Channel {
  std::atomic<size_t> written, read;
  char bytes[1 << 20];
};

}  // namespace

struct C_CCLComm_st {
  size_t rank, ranks;
  Channel* channels;

  size_t bytes() const { return ranks * ranks * sizeof(Channel); }
};

namespace sim {
namespace {

struct Address {
  int process, descriptor;
};

struct Transfer {
  Channel* channel;
  bool sending;
  char* data;
  size_t left;

  bool advance() {
    size_t ring = sizeof channel->bytes, held = channel->written - channel->read;
    auto& position = sending ? channel->written : channel->read;
    size_t size = std::min({left, sending ? ring - held : held, ring - position % ring});
    char* slot = channel->bytes + position % ring;
    memcpy(sending ? slot : data, sending ? data : slot, size);
    position += size, data += size, left -= size;
    return size;
  }
};

C_CCLComm world = nullptr;
thread_local std::vector<Transfer> queued;
thread_local std::vector<std::pair<const char*, Values>> results;
thread_local std::list<std::string> stale_inputs;
thread_local int open_groups = 0;

Values buffer(const void* data, size_t count, C_DataType type) {
  // In the order of C_DataType. The second half of a complex number is one more value.
  using T = DataType;
  static const T types[] = {T::UNDEFINED, T::BOOL,    T::UINT8,    T::UINT16,  T::UINT32, T::UINT64,
                            T::INT8,      T::INT16,   T::INT32,    T::INT64,   T::FLOAT16, T::FLOAT32,
                            T::FLOAT64,   T::BFLOAT16, T::FLOAT32, T::FLOAT64};
  return {static_cast<char*>(const_cast<void*>(data)), int64_t(count) * (type >= COMPLEX64 ? 2 : 1), types[type]};
}

size_t bytes(Values values) { return values.size * phi::SizeOf(values.dtype); }

// An input as the collective's stream sees it.
Values seen(const char* callback, C_Stream stream, Values input) {
  if (auto stale = stale_bytes(reader_for(callback, stream), input.data, bytes(input)))
    input.data = stale_inputs.emplace_back(std::move(*stale)).data();
  return input;
}

// Call it after `seen`: an output may be an input too.
Values written(C_Stream stream, Values output) {
  note_write(stream, output.data, bytes(output), bytes_before(output.data, bytes(output)));
  return output;
}

Values part(Values first, size_t index) { return {first.data + index * bytes(first), first.size, first.dtype}; }

void send(C_CCLComm comm, size_t to, Values values) {
  queued.push_back({&comm->channels[comm->rank * comm->ranks + to], true, values.data, bytes(values)});
}

void receive(C_CCLComm comm, size_t from, Values values) {
  queued.push_back({&comm->channels[from * comm->ranks + comm->rank], false, values.data, bytes(values)});
}

// All transfers move together, so that two ranks which send to each other cannot block.
void complete() {
  for (int pause = 20; true; pause = std::min(2 * pause, 5000)) {
    std::set<std::pair<Channel*, bool>> busy;
    bool moved = false;
    for (Transfer& transfer : queued)
      if (transfer.left && busy.insert({transfer.channel, transfer.sending}).second) moved |= transfer.advance();
    if (busy.empty()) return queued.clear();
    if (moved) pause = 10;
    else usleep(pause);
  }
}

// Each rank gives `input` (or, with `scatter`, its r-th part) to rank r, which combines what it gets.
void combine(C_CCLComm comm, Values input, bool scatter, C_CCLReduceOp operation, Values output) {
  std::string storage(comm->ranks * bytes(input), 0);
  Values terms{storage.data(), input.size, input.dtype};
  for (size_t peer = 0; peer < comm->ranks; ++peer) {
    send(comm, peer, part(input, scatter * peer));
    receive(comm, peer, part(terms, peer));
  }
  complete();
  for (int64_t i = 0; i < output.size; ++i) {
    Values::Number total = terms.get(i);
    for (size_t peer = 1; peer < comm->ranks; ++peer) {
      Values::Number term = part(terms, peer).get(i);
      total = operation == MAX ? std::max(total, term) : operation == MIN ? std::min(total, term)
              : operation == PRODUCT ? total * term : total + term;
    }
    output.set(i, operation == AVG ? total / comm->ranks : total);
  }
}

// Within a group, transfers wait for its end.
C_Status flush(const char* callback = nullptr, Values result = {}) {
  if (callback) results.push_back({callback, result});
  if (open_groups) return C_SUCCESS;
  complete();
  C_Status worst = C_SUCCESS;
  for (auto [name, values] : results) worst = std::max(worst, finish(name, values));
  results.clear();
  stale_inputs.clear();
  return worst;
}

void install_communicators(C_DeviceInterface& d) {
  d.xccl_get_unique_id_size = [](size_t* size) { return *size = sizeof(Address), C_SUCCESS; };
  d.xccl_get_unique_id = [](C_CCLRootId* id) {
    Address address{getpid(), memfd_create("npu-sim-xccl", MFD_CLOEXEC)};
    memcpy(id->data, &address, sizeof address);
    return address.descriptor < 0 ? C_FAILED : C_SUCCESS;
  };
  d.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    auto* address = static_cast<Address*>(id->data);
    auto path = "/proc/" + std::to_string(address->process) + "/fd/" + std::to_string(address->descriptor);
    C_CCLComm_st made{rank, ranks};
    int file = open(path.c_str(), O_RDWR);
    if (file < 0 || ftruncate(file, made.bytes())) return C_FAILED;
    void* memory = mmap(nullptr, made.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory == MAP_FAILED) return C_FAILED;
    made.channels = static_cast<Channel*>(memory);
    *comm = new C_CCLComm_st(made);
    if (!world && ranks == size_t(atoi(environment("PADDLE_TRAINERS_NUM").c_str()))) world = *comm;
    return C_SUCCESS;
  };
  d.xccl_destroy_comm = [](C_CCLComm comm) {
    if (comm == world) world = nullptr;
    munmap(comm->channels, comm->bytes());
    delete comm;
    return C_SUCCESS;
  };
  d.xccl_group_start = [] { return ++open_groups, C_SUCCESS; };
  d.xccl_group_end = [] { return --open_groups, flush(); };
}

void install_collectives(C_DeviceInterface& d) {
  accept_faults_in({"xccl_all_reduce", "xccl_reduce", "xccl_reduce_scatter", "xccl_broadcast", "xccl_all_gather",
                    "xccl_all_to_all", "xccl_send", "xccl_recv"});
  d.xccl_all_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp operation,
                         C_CCLComm comm, C_Stream stream) {
    Values input = seen("xccl_all_reduce", stream, buffer(in, count, type));
    Values result = written(stream, buffer(out, count, type));
    combine(comm, input, false, operation, result);
    return flush("xccl_all_reduce", result);
  };
  d.xccl_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp operation, size_t root,
                     C_CCLComm comm, C_Stream stream) {
    Values input = seen("xccl_reduce", stream, buffer(in, count, type));
    Values result = written(stream, buffer(out, comm->rank == root ? count : 0, type));
    combine(comm, input, false, operation, result);
    return flush("xccl_reduce", result);
  };
  d.xccl_reduce_scatter = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp operation,
                             C_CCLComm comm, C_Stream stream) {
    Values input = seen("xccl_reduce_scatter", stream, buffer(in, count * comm->ranks, type));
    Values result = written(stream, buffer(out, count, type));
    combine(comm, buffer(input.data, count, type), true, operation, result);
    return flush("xccl_reduce_scatter", result);
  };
  d.xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream stream) {
    Values values = buffer(data, count, type);
    if (comm->rank != root) return receive(comm, root, written(stream, values)), flush("xccl_broadcast", values);
    values = seen("xccl_broadcast", stream, values);
    for (size_t peer = 0; peer < comm->ranks; ++peer)
      if (peer != root) send(comm, peer, values);
    return flush("xccl_broadcast");
  };
  d.xccl_all_gather = [](void* in, void* out, size_t count, C_DataType type, C_CCLComm comm, C_Stream stream) {
    Values input = seen("xccl_all_gather", stream, buffer(in, count, type));
    Values result = written(stream, buffer(out, count * comm->ranks, type));
    for (size_t peer = 0; peer < comm->ranks; ++peer) {
      send(comm, peer, input);
      receive(comm, peer, part(buffer(out, count, type), peer));
    }
    return flush("xccl_all_gather", result);
  };
  d.xccl_all_to_all = [](const void** in, const size_t* in_counts, const C_DataType* in_types, void** out,
                         const size_t* out_counts, const C_DataType* out_types, size_t, size_t ranks,
                         C_CCLComm comm, C_Stream stream) {
    for (size_t peer = 0; peer < ranks; ++peer)
      send(comm, peer, seen("xccl_all_to_all", stream, buffer(in[peer], in_counts[peer], in_types[peer])));
    for (size_t peer = 0; peer < ranks; ++peer) {
      Values result = written(stream, buffer(out[peer], out_counts[peer], out_types[peer]));
      receive(comm, peer, result);
      results.push_back({"xccl_all_to_all", result});
    }
    return flush();
  };
  d.xccl_send = [](void* data, size_t count, C_DataType type, size_t to, C_CCLComm comm, C_Stream stream) {
    return send(comm, to, seen("xccl_send", stream, buffer(data, count, type))), flush("xccl_send");
  };
  d.xccl_recv = [](void* data, size_t count, C_DataType type, size_t from, C_CCLComm comm, C_Stream stream) {
    Values result = written(stream, buffer(data, count, type));
    return receive(comm, from, result), flush("xccl_recv", result);
  };
}

Extension communicators(install_communicators), collectives(install_collectives);

}  // namespace

std::vector<std::string> trade(C_CCLComm comm, const std::vector<std::string>& parts) {
  std::vector<uint64_t> own(comm->ranks), theirs(comm->ranks);
  for (size_t peer = 0; peer < comm->ranks; ++peer) {
    own[peer] = parts.at(peer).size();
    send(comm, peer, buffer(&own[peer], 1, UINT64));
    receive(comm, peer, buffer(&theirs[peer], 1, UINT64));
  }
  complete();
  std::vector<std::string> received(comm->ranks);
  for (size_t peer = 0; peer < comm->ranks; ++peer) {
    received[peer].resize(theirs[peer]);
    send(comm, peer, buffer(parts[peer].data(), own[peer], UINT8));
    receive(comm, peer, buffer(received[peer].data(), theirs[peer], UINT8));
  }
  complete();
  return received;
}

void send_message(C_CCLComm comm, size_t to, const std::string& message) {
  uint64_t size = message.size();
  send(comm, to, buffer(&size, 1, UINT64));
  send(comm, to, buffer(message.data(), size, UINT8));
  complete();
}

std::string receive_message(C_CCLComm comm, size_t from) {
  uint64_t size;
  receive(comm, from, buffer(&size, 1, UINT64));
  complete();
  std::string message(size, 0);
  receive(comm, from, buffer(message.data(), size, UINT8));
  complete();
  return message;
}

bool add_over_ranks(std::vector<double>& sums) {
  if (!world) return atoi(environment("PADDLE_TRAINERS_NUM").c_str()) <= 1;
  Values values = buffer(sums.data(), sums.size(), C_DataType::FLOAT64);
  combine(world, values, false, SUM, values);
  return flush("xccl_all_reduce", values) == C_SUCCESS;
}

}  // namespace sim
