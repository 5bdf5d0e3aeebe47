// A progress line on standard error.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

namespace example {

// A terminal gets one line that is redrawn; a log gets a line every ten seconds, and the milestones.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine() {
    if (is_drawn_) std::fputc('\n', stderr);
  }

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // Makes room for other output, which may go to the same terminal.
  void clear() {
    if (is_drawn_) std::fputs("\r\033[K", stderr);
    is_drawn_ = false;
  }

  void show(const char* text, bool is_milestone) {
    if (!is_terminal_ && !is_milestone && seconds() < logged_ + 10) return;
    logged_ = seconds();
    clear();
    std::fprintf(stderr, "%.*s%s", width(), text, is_terminal_ ? "" : "\n");
    is_drawn_ = is_terminal_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // A line that wrapped could not be redrawn.
  static int width() {
    winsize size{};
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col - 1 : 160;
  }

  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  bool is_drawn_ = false;
  Clock::time_point start_ = Clock::now();
  double logged_ = 0;
};

}  // namespace example
