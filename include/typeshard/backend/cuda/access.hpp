// What a program can do with a rank's GPU directly: use its stream, wait for it, and move tensors on and off it.
#pragma once

#include <memory>
#include <utility>

#include "typeshard/backend/cpu/backend.hpp"
#include "typeshard/comm/nccl/transport.hpp"
#include "typeshard/ops/custom.hpp"
#include "typeshard/tensor/tensor.hpp"

namespace typeshard {
namespace detail::gpu {

// The launch's transport of host memory, for a second owner.
class SharedTransport final : public Transport {
 public:
  explicit SharedTransport(Transport& host) : host_(host) {}

  Ticket start(const Call& call, Overlap overlap) override { return host_.start(call, overlap); }
  void wait(Ticket ticket) override { host_.wait(ticket); }

 private:
  Transport& host_;
};

TYPESHARD_COLD inline const DeviceMesh& on_cpu(const DeviceMesh& mesh, const CallSite& site) {
  Rank& rank = mesh.rank();
  rank.require_current(site);
  Ref<Rank>& host = transport_of(rank).cpu_rank();
  if (!host) {
    host = Ref<Rank>(new Rank(rank.index(), rank.checks(), std::make_unique<cpu::HostQueue>(),
                              std::make_unique<SharedTransport>(transport_of(rank).channel())));
    host->share_log_of(rank);
  }
  return host->arrange(mesh.grid(), mesh.order());
}

[[gnu::noinline]] inline Array downloaded(const Array& x, const CallSite& site) {
  const TensorImpl& node = usable(x, site);
  Array y = allocate(on_cpu(node.mesh, site), node.layout, node.box, site);
  node.rank().queue().download(node.data, y->data, node.bytes());
  return with_value_of(std::move(y), x, nullptr, site);
}

[[gnu::noinline]] inline Array uploaded(const Array& x, const DeviceMesh& mesh, const CallSite& site) {
  const TensorImpl& node = usable(x, site);
  if (const DeviceMesh& host = on_cpu(mesh, site); &node.mesh != &host) refuse_meshes(node.mesh, host, site);
  Array y = allocate(mesh, node.layout, node.box, site);
  mesh.rank().queue().upload(dense_copy(node.box.count), node.element_size(), node.data, y->data);
  return with_value_of(std::move(y), x, nullptr, site);
}

}  // namespace detail::gpu

/// This rank's compute stream. A kernel launched on it runs in order with the operations on the mesh. Waits until the
/// peers' hosts have started the collectives that this rank has, and throws if they disagree.
template <detail::AnyAxis... Axes>
cudaStream_t cuda_stream(const Mesh<Cuda, Axes...>& mesh, detail::SourceLocation where = {}) {
  const auto& queue = detail::gpu::device_of(current_rank(mesh, {"cuda_stream", where}).queue());
  queue.compare_collectives();
  return queue.stream();
}

/// The same, inside the kernel of a user's operation. Waits only for peers that are threads of this process.
template <class T, detail::AnyShape S>
cudaStream_t cuda_stream(const Piece<T, S, Cuda>& piece) {
  detail::gpu::await_peer_launches();
  return detail::gpu::stream_of(node_of(piece).rank().queue());
}

/// Waits for all that this rank has started on its GPU, and throws any error that was found there. No communication.
template <detail::AnyAxis... Axes>
void synchronize(const Mesh<Cuda, Axes...>& mesh, detail::SourceLocation where = {}) {
  detail::Rank& rank = current_rank(mesh, {"synchronize", where});
  detail::gpu::transport_of(rank).join();
  detail::gpu::device_of(rank.queue()).wait();
}

/// The same ranks, arranged alike, as CPUs. It has its own memory and traffic counts. No communication.
template <detail::AnyAxis... Axes>
Mesh<Cpu, Axes...> cpu_mesh(const Mesh<Cuda, Axes...>& mesh, detail::SourceLocation where = {}) {
  return Mesh<Cpu, Axes...>(detail::gpu::on_cpu(device_mesh_of(mesh), {"cpu_mesh", where}));
}

/// A copy of `x`, in the same placements, on `cpu_mesh(x.mesh())`. Waits for the GPU. No communication.
template <Element T, detail::AnyShape S, detail::AnyAxis... Axes, class... P>
auto to_cpu(const Tensor<T, S, Mesh<Cuda, Axes...>, P...>& x, detail::SourceLocation where = {}) {
  return Tensor<T, S, Mesh<Cpu, Axes...>, P...>(detail::gpu::downloaded(array_of(x), {"to_cpu", where}));
}

/// A copy on `mesh`, in the same placements, of a tensor that lies on `cpu_mesh(mesh)`. No communication.
template <Element T, detail::AnyShape S, detail::AnyAxis... Axes, class... P>
auto to_cuda(const Tensor<T, S, Mesh<Cpu, Axes...>, P...>& x, const Mesh<Cuda, Axes...>& mesh,
             detail::SourceLocation where = {}) {
  return Tensor<T, S, Mesh<Cuda, Axes...>, P...>(
      detail::gpu::uploaded(array_of(x), device_mesh_of(mesh), {"to_cuda", where}));
}

}  // namespace typeshard
