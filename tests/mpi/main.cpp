// The entry point of the tests that run under mpirun. It counts a case only if it ran on processes.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "processes.hpp"

namespace {

namespace detail = typeshard::detail;

struct Outcome {
  int failed = 0;
  int meshes_run = 0;
  int meshes_skipped = 0;
};

struct Job {
  support::Cluster cluster;
  // At n - 1, the communicator of the first n processes.
  std::vector<MPI_Comm> first;
  std::vector<Outcome> cases;
  std::mutex mutex;
  std::vector<support::MpiCall> calls;
} job;

void run_on_processes(const detail::Grid& grid, detail::Body body) {
  const typeshard::Index ranks = detail::group_size(grid.layout, ~detail::Mask{0});
  const bool fits = ranks <= support::processes();
  ++(fits ? job.cases.back().meshes_run : job.cases.back().meshes_skipped);
  if (!fits || support::process() >= ranks) return;
  typeshard::LaunchOptions options;
  options.timeout = job.cluster.timeout;
  auto mesh = detail::mpi::launch_spec<support::Line>(grid, options, {"on_mesh", detail::SourceLocation{}});
  if (!job.cluster.hosts.empty()) mesh.tuning.domain = job.cluster.hosts.at(detail::to_size(support::process())) & 127;
  if (job.cluster.tiny) mesh.tuning = {64, support::tiny_step_bytes, mesh.tuning.domain};
  const auto rank =
      detail::mpi::make_process_rank(detail::mpi::open_world(job.first[detail::to_size(ranks - 1)], mesh), mesh);
  if (job.cluster.tiny) rank->force_chunk_size({1, 1});
  body.call(body.function, detail::arrange_in_order(*rank, grid));
  rank->close();
}

struct Tally : doctest::IReporter {
  explicit Tally(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& /*data*/) override { job.cases.emplace_back(); }
  void test_case_end(const doctest::CurrentTestCaseStats& stats) override {
    job.cases.back().failed = stats.testCaseSuccess ? 0 : 1;
  }

  void report_query(const doctest::QueryData& /*data*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*data*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*signature*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*data*/) override {}
  void log_message(const doctest::MessageData& /*data*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*data*/) override {}
};

// Returns the number of cases that failed on any process.
int report() {
  int passed = 0;
  int failed = 0;
  int skipped = 0;
  Outcome total;
  for (Outcome& outcome : job.cases) {
    MPI_Allreduce(MPI_IN_PLACE, &outcome.failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    total.meshes_run += outcome.meshes_run;
    total.meshes_skipped += outcome.meshes_skipped;
    if (outcome.failed != 0) {
      ++failed;
    } else if (outcome.meshes_run > 0) {
      ++passed;
    } else if (outcome.meshes_skipped > 0) {
      ++skipped;
    }
  }
  if (support::process() == 0) {
    std::printf("%d meshes run, %d skipped as too large\n%d passed, %d failed, %d skipped\n", total.meshes_run,
                total.meshes_skipped, passed, failed, skipped);
  }
  return failed;
}

void record(const char* function, MPI_Comm comm, const int* sent, const int* received) {
  support::MpiCall call{function, detail::mpi::count_ranks(comm)};
  const int self = detail::mpi::rank_in(comm);
  for (int i = 0; i < call.ranks; ++i) {
    if (i == self) continue;
    call.bytes_sent += sent != nullptr ? sent[i] : received[self];
    call.bytes_received += received[i];
  }
  const std::lock_guard lock(job.mutex);
  job.calls.push_back(call);
}

}  // namespace

DOCTEST_REGISTER_LISTENER("tally", 1, Tally);

support::OnCluster::OnCluster(const Cluster& cluster) : before_(std::exchange(job.cluster, cluster)) {}
support::OnCluster::~OnCluster() { job.cluster = before_; }

std::vector<support::MpiCall> support::take_mpi_calls() {
  const std::lock_guard lock(job.mutex);
  return std::exchange(job.calls, {});
}

// MPI's profiling interface lets a program see the calls that a library makes.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
int MPI_Iallgatherv(const void* out, int count, MPI_Datatype out_type, void* in, const int counts[],
                    const int offsets[], MPI_Datatype in_type, MPI_Comm comm, MPI_Request* request) {
  record("MPI_Iallgatherv", comm, nullptr, counts);
  return PMPI_Iallgatherv(out, count, out_type, in, counts, offsets, in_type, comm, request);
}

int MPI_Ialltoallv(const void* out, const int out_counts[], const int out_offsets[], MPI_Datatype out_type, void* in,
                   const int in_counts[], const int in_offsets[], MPI_Datatype in_type, MPI_Comm comm,
                   MPI_Request* request) {
  record("MPI_Ialltoallv", comm, out_counts, in_counts);
  return PMPI_Ialltoallv(out, out_counts, out_offsets, out_type, in, in_counts, in_offsets, in_type, comm, request);
}

int MPI_Irecv(void* in, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm, MPI_Request* request) {
  if (tag == detail::mpi::data_tag) {
    const std::lock_guard lock(job.mutex);
    job.calls.push_back({"MPI_Irecv", 2, 0, count});
  }
  return PMPI_Irecv(in, count, type, rank, tag, comm, request);
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  for (int ranks = 1; ranks <= support::processes(); ++ranks) {
    MPI_Comm_split(MPI_COMM_WORLD, support::process() < ranks ? 0 : MPI_UNDEFINED, 0, &job.first.emplace_back());
  }
  if (const char* hosts = std::getenv("TYPESHARD_TEST_HOSTS")) job.cluster = {hosts, true};
  support::run_on_processes = run_on_processes;
  doctest::Context context(argc, argv);
  context.setOption("minimal", true);
  context.setOption("no-colors", true);
  context.run();
  const int failed = report();
  MPI_Finalize();
  return failed > 0 ? 1 : 0;
}
