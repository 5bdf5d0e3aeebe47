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
    Process::instance().enlist(world_, *this);
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    stop();
    Process::instance().retire(*world_);
  }

  void poll() override {
    attend();
    if (world_->watch.has_failed() && !world_->has_ended_well) world_->watch.throw_if_failed();
  }

  void finish() override {
    stop();
    if (can_attend()) world_->watch.leave();
  }

 private:
  void run(const Call& call) override {
    world_->watch.throw_if_failed();
    try {
      world_->collectives.run(call);
    } catch (...) {
      world_->watch.fail(message_of(std::current_exception()));
      throw;
    }
  }

  // Shared memory needs no call of MPI, but MPI_THREAD_SINGLE allows no second thread at all.
  bool may_use_thread() const override {
    const int level = world_->thread_level;
    if (world_->watch.has_failed()) return false;
    return level == MPI_THREAD_MULTIPLE || (level != MPI_THREAD_SINGLE && world_->is_one_host);
  }

  bool can_attend() const { return world_->watch.may_call_mpi() && world_->comm != MPI_COMM_NULL; }

  bool attend() noexcept override {
    if (!can_attend()) return false;
    try {
      world_->watch.poll();
    } catch (const std::exception& error) {
      world_->watch.close(error.what());
    }
    return world_->thread_level != MPI_THREAD_MULTIPLE;
  }

  std::shared_ptr<World> world_;
};

}  // namespace typeshard::detail::mpi
