// The transport of a rank that is an MPI process.
#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "typeshard/comm/host_transport.hpp"
#include "typeshard/comm/mpi/process.hpp"

namespace typeshard::detail::mpi {

class MpiTransport final : public HostTransport {
 public:
  explicit MpiTransport(std::shared_ptr<World> world) : world_(std::move(world)) {
    Process::instance().add(world_, *this);
  }
  ~MpiTransport() override {
    stop();
    Process::instance().release(*world_);
  }

  void poll() override {
    progress();
    if (world_->detector.has_failed() && !world_->is_shut_down) world_->detector.throw_if_failed();
  }

  void finish() override {
    stop();
    if (can_progress()) world_->detector.leave();
  }

 private:
  void run(const Call& call) override {
    world_->detector.throw_if_failed();
    try {
      world_->collectives.run(call);
    } catch (...) {
      world_->detector.fail(message_of(std::current_exception()));
      throw;
    }
  }

  // Shared memory needs no MPI call, but MPI_THREAD_SINGLE allows no second thread at all.
  bool may_use_thread() const override {
    const int level = world_->thread_level;
    if (world_->detector.has_failed()) return false;
    return level == MPI_THREAD_MULTIPLE || (level != MPI_THREAD_SINGLE && world_->is_one_host);
  }

  bool can_progress() const { return world_->detector.may_call_mpi() && world_->comm != MPI_COMM_NULL; }

  bool progress() noexcept override {
    if (!can_progress()) return false;
    try {
      world_->detector.poll();
    } catch (const std::exception& error) {
      world_->detector.close(error.what());
    }
    return world_->thread_level != MPI_THREAD_MULTIPLE;
  }

  std::shared_ptr<World> world_;
};

}  // namespace typeshard::detail::mpi
