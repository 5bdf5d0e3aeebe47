// The time during which a job is stopped does not count towards its timeout.
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "support/ranks.hpp"
#include "typeshard/typeshard.hpp"

namespace {

using namespace typeshard;
using Line = Mesh<Cpu, support::tp>;
using std::chrono::milliseconds;

// Rank 1 stops the process while rank 0 waits for it, and is still a little late afterwards.
[[noreturn]] void stop_during_a_collective() {
  const auto body = [](const Line& mesh) {
    if (mesh.rank() == 1) {
      std::this_thread::sleep_for(milliseconds(50));
      std::raise(SIGSTOP);
      std::this_thread::sleep_for(milliseconds(50));
    }
    to_vector(zeros<float, Partial<>>(mesh, Shape<dyn>{8}));
  };
  _exit(support::error_of([&] { launch<Line>({2}, body, {.timeout = 1}); }) == "(no error)" ? 0 : 1);
}

TEST_CASE("a launch that is suspended for longer than its timeout goes on") {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) stop_during_a_collective();
  int status = 0;
  waitpid(child, &status, WUNTRACED);
  REQUIRE(WIFSTOPPED(status));
  std::this_thread::sleep_for(milliseconds(1200));
  kill(child, SIGCONT);
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

}  // namespace
