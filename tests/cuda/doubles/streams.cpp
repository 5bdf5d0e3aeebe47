// Streams and events, whose work is put off for as long as the documentation allows.
#include <algorithm>
#include <set>

#include "capture.hpp"

using namespace doubles;

struct CUevent_st {
  int device;
  Stream* stream = nullptr;
  std::uint64_t position = 0;
  std::uint64_t collectives_seen = 0;
  std::shared_ptr<Capture> capture{};
  std::size_t lane = 0;
  std::map<std::size_t, std::uint64_t> seen{};
};

namespace doubles {
namespace {

std::set<Stream*> busy;
std::uint64_t collectives_issued = 0;
// By device. Only a thread can order its own, so launches that run side by side are not compared.
thread_local std::map<int, std::uint64_t> latest_collective;
thread_local bool polls = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

bool advance(Stream& stream, std::uint64_t position) {
  const auto is_there = [&] { return stream.issued - stream.backlog.size() >= position; };
  if (is_there() || stream.is_running) return is_there();
  const OnDevice access;
  stream.is_running = true;
  while (!is_there() && stream.backlog.front().run()) stream.backlog.pop_front();
  stream.is_running = false;
  if (stream.backlog.empty()) busy.erase(&stream);
  return is_there();
}

void add(Stream& stream, std::function<Work()> make) {
  if (!stream.capture) {
    enqueue(stream, make());
    return;
  }
  Capture::Lane& lane = stream.capture->lanes[stream.lane];
  lane.worked = ++lane.issued;
  stream.capture->nodes.push_back({stream.lane, std::move(make), {}});
}

bool has_collectives_under_way(int device) {
  return std::ranges::any_of(busy, [&](const Stream* stream) {
    return stream->device == device && stream->issuer == std::this_thread::get_id() &&
           std::ranges::any_of(stream->backlog, [](const Work& work) { return !work.clique.empty(); });
  });
}

void wait_in_capture(Stream& stream, const CUevent_st& event) {
  require(event.capture != nullptr, "a capturing stream waits for an event from outside the capture");
  require(event.capture->is_open, "a wait for an event of a capture that has ended");
  require(!stream.capture || stream.capture == event.capture, "a wait that would merge two captures");
  Capture& capture = *event.capture;
  if (!stream.capture) {
    stream.capture = event.capture;
    stream.lane = capture.lanes.size();
    capture.lanes.push_back({&stream});
  }
  Capture::Lane& lane = capture.lanes[stream.lane];
  ++lane.issued;
  for (const auto& [other, position] : event.seen) lane.seen[other] = std::max(lane.seen[other], position);
  capture.nodes.push_back({stream.lane, {}, {event.lane, event.position}});
}

}  // namespace

void enqueue(Stream& stream, Work work) {
  stream.backlog.push_back(std::move(work));
  ++stream.issued;
  busy.insert(&stream);
}

void enqueue_wait(Stream& stream, Stream& other, std::uint64_t position) {
  enqueue(stream, {[&other, position] { return advance(other, position); }});
}

void number_collective(Stream& stream) {
  std::uint64_t& latest = latest_collective[stream.device];
  if (stream.collectives_seen != latest) {
    require(stream.capture ? !stream.capture->has_collectives : !has_collectives_under_way(stream.device),
            "two collectives on one GPU are not ordered by a stream or an event");
  }
  stream.collectives_seen = latest = ++collectives_issued;
  stream.issuer = std::this_thread::get_id();
  if (stream.capture) stream.capture->has_collectives = true;
}

Stream& stream_of(cudaStream_t handle) {
  static std::map<int, Stream> legacy;
  if (handle == nullptr || handle == cudaStreamLegacy) {
    return legacy.try_emplace(current_device(), Stream{current_device()}).first->second;
  }
  require(handle != cudaStreamPerThread, "cudaStreamPerThread is another stream on each thread that is given it");
  require_live(handle);
  return *handle;
}

void submit(cudaStream_t handle, std::function<void()> work) {
  Stream& stream = stream_of(handle);
  add(stream, [work = std::move(work)] {
    return Work{[work] {
      work();
      return true;
    }};
  });
}

void submit_collective(Stream& stream, std::function<Work()> make) {
  number_collective(stream);
  add(stream, std::move(make));
}

void pull(const std::string& clique) {
  // Each member that is pulled would pull all the others again.
  static std::set<std::string> under_way;
  const auto [mark, is_first] = under_way.insert(clique);
  if (!is_first) return;
  for (Stream* stream : std::vector(busy.begin(), busy.end())) {
    const auto found = std::ranges::find(stream->backlog, clique, &Work::clique);
    if (found == stream->backlog.end()) continue;
    advance(*stream, stream->issued + 1 - static_cast<std::uint64_t>(stream->backlog.end() - found));
  }
  under_way.erase(mark);
}

void push_collectives() {
  for (Stream* stream : std::vector(busy.begin(), busy.end())) {
    std::size_t count = stream->backlog.size();
    while (count > 0 && stream->backlog[count - 1].clique.empty()) --count;
    advance(*stream, stream->issued - stream->backlog.size() + count);
  }
}

void await_room(Entry& entry, Stream& stream) {
  constexpr std::size_t room = 1024;
  if (stream.capture || stream.backlog.size() < room) return;
  count_call("a launch into a full queue");
  entry.block_until([&] { return advance(stream, stream.issued - room / 2); });
}

bool is_polling() { return polls; }

bool drain(Stream& stream) {
  require(!stream.capture, "a capturing stream is queried or synchronised");
  return advance(stream, stream.issued);
}

}  // namespace doubles

cudaError_t cudaDeviceSynchronize() {
  Entry entry(__func__);
  require_no_capture(__func__);
  for (Stream* stream : std::vector(busy.begin(), busy.end())) {
    if (stream->device == current_device()) entry.block_until([&] { return advance(*stream, stream->issued); });
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  const Entry entry(__func__);
  require(flags == cudaStreamNonBlocking, "streams that synchronise with the legacy one are not modelled");
  *stream = create(Stream{current_device(), priority});
  return cudaSuccess;
}

// Its work still runs, and nothing else would ask for it.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Entry entry(__func__);
  drain(stream_of(stream));
  release(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  const Entry entry(__func__);
  *device = stream_of(stream).device;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Entry entry(__func__);
  polls = true;
  const bool is_done = drain(stream_of(stream));
  polls = false;
  return is_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Entry entry(__func__);
  entry.block_until([&] { return drain(stream_of(stream)); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const Entry entry(__func__);
  *event = create(CUevent_st{current_device()});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Entry entry(__func__);
  release(event);
  *event = {event->device};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Entry entry(__func__);
  require_live(event);
  Stream& on = stream_of(stream);
  require(on.device == event->device, "an event is recorded on a stream of another device");
  *event = {on.device, &on, on.issued, on.collectives_seen, on.capture, on.lane};
  if (on.capture) {
    event->seen = on.capture->lanes[on.lane].seen;
    event->seen[on.lane] = event->position = on.capture->lanes[on.lane].issued;
  }
  return cudaSuccess;
}

// Asking does not make the work run, so that a caller who then goes on without waiting is found out. Only one who
// keeps asking is waiting. A watchdog, which is known by its relaxed capture mode, asks once, after a long time.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Entry entry(__func__);
  thread_local cudaEvent_t asked_last = nullptr;
  thread_local int times = 0;
  require_live(event);
  require(!event->capture, "a captured event is queried");
  times = std::exchange(asked_last, event) == event ? times + 1 : 0;
  if (event->stream == nullptr) return cudaSuccess;
  if (times > 100 || capture_mode == cudaStreamCaptureModeRelaxed) advance(*event->stream, event->position);
  return event->stream->issued - event->stream->backlog.size() >= event->position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Entry entry(__func__);
  require_live(event);
  require(!event->capture, "a captured event is synchronised");
  entry.block_until([&] { return event->stream == nullptr || advance(*event->stream, event->position); });
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

// What counts is the event's state now; one that was never recorded is no reason to wait.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Entry entry(__func__);
  require_live(event);
  Stream& on = stream_of(stream);
  if (event->stream == nullptr) return cudaSuccess;
  if (on.device == event->device) on.collectives_seen = std::max(on.collectives_seen, event->collectives_seen);
  if (on.capture || event->capture) {
    wait_in_capture(on, *event);
  } else if (settings().fault != Fault::no_event_waits) {
    enqueue_wait(on, *event->stream, event->position);
  }
  return cudaSuccess;
}
