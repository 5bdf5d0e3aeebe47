// The capture of streams into graphs, and their replay.
#include "capture.hpp"

using namespace doubles;

struct CUgraph_st {
  std::shared_ptr<Capture> capture;
};

struct CUgraphExec_st {
  std::shared_ptr<Capture> capture;
};

namespace doubles {
namespace {

// By device.
std::map<int, int> open_captures;

}  // namespace

void require_no_capture(const char* call) {
  if (open_captures[current_device()] > 0) violation(std::string(call) + " invalidates a capture on its GPU");
}

}  // namespace doubles

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const Entry entry(__func__);
  require_live(stream);
  require(!stream->capture, "the stream is capturing already");
  stream->capture = std::make_shared<Capture>();
  stream->capture->lanes.push_back({stream});
  stream->lane = 0;
  ++open_captures[stream->device];
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Entry entry(__func__);
  const std::shared_ptr<Capture> capture = stream_of(stream).capture;
  require(capture && stream->lane == 0, "a capture ends on a stream that did not begin it");
  capture->is_open = false;
  --open_captures[stream->device];
  bool is_joined = true;
  for (std::size_t i = 0; i < capture->lanes.size(); ++i) {
    capture->lanes[i].stream->capture = nullptr;
    is_joined = is_joined && (i == 0 || capture->lanes[0].seen[i] >= capture->lanes[i].worked);
  }
  capture->graphs += is_joined ? 1 : 0;
  *graph = is_joined ? create(CUgraph_st{capture}) : nullptr;
  return is_joined ? cudaSuccess : cudaErrorStreamCaptureUnjoined;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  const Entry entry(__func__);
  require_live(graph);
  for (const Capture::Lane& lane : graph->capture->lanes) {
    require(lane.stream->priority == graph->capture->lanes[0].stream->priority ||
                (flags & cudaGraphInstantiateFlagUseNodePriority) != 0,
            "a graph loses the priority of a captured stream");
  }
  ++graph->capture->graphs;
  *executable = create(CUgraphExec_st{graph->capture});
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const Entry entry(__func__);
  require_live(executable);
  const Capture& capture = *executable->capture;
  std::vector<Stream*> lanes{&stream_of(stream)};
  require(!lanes[0]->capture, "graphs within graphs are not modelled");
  if (capture.has_collectives) number_collective(*lanes[0]);
  while (lanes.size() < capture.lanes.size()) {
    lanes.push_back(create(Stream{lanes[0]->device}));
    release(lanes.back());
  }
  const std::uint64_t start = lanes[0]->issued;
  for (const Node& node : capture.nodes) {
    if (node.make) {
      enqueue(*lanes[node.lane], node.make());
    } else {
      enqueue_wait(*lanes[node.lane], *lanes[node.after.lane],
                   node.after.position + (node.after.lane == 0 ? start : 0));
    }
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const Entry entry(__func__);
  release(graph);
  --graph->capture->graphs;
  graph->capture = nullptr;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  const Entry entry(__func__);
  release(executable);
  --executable->capture->graphs;
  executable->capture = nullptr;
  return cudaSuccess;
}
