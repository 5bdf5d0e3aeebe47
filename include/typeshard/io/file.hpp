// Reads parts of files, and replaces files whole, with errors that name them.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "typeshard/core/error.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail {

[[noreturn]] inline void throw_file_error(const std::string& file, const std::string& problem) {
  throw Error("typeshard: " + file + ": " + problem);
}

[[noreturn]] inline void throw_errno(const std::string& file, const char* problem) {
  const int code = errno;
  throw_file_error(file, problem + (": " + std::generic_category().message(code)));
}

// Text from a file may be huge or hold control characters; a message must not.
inline std::string printable(std::string_view text) {
  constexpr std::size_t limit = 240;
  std::string shown(text.substr(0, limit));
  for (char& c : shown) {
    if (static_cast<unsigned char>(c) < ' ') c = '?';
  }
  return text.size() > limit ? shown + "..." : shown;
}

inline std::string in_quotes(std::string_view text) {
  std::string shown = "'";
  return shown.append(printable(text)).append("'");
}

class FileDescriptor {
 public:
  FileDescriptor() = default;
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() { close(); }

  bool open(const std::string& path, int flags) {
    close();
    number_ = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
    return number_ >= 0;
  }
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }
  int number() const { return number_; }

 private:
  int number_ = -1;
};

// Tells a file from another one that has since taken its name.
struct FileVersion {
  ino_t inode = 0;
  Index size = 0;
  time_t modified = 0;

  bool operator==(const FileVersion&) const = default;
};

class InputFile {
 public:
  explicit InputFile(std::string path) : path_(std::move(path)) {
    struct stat status{};
    // Opening a pipe would otherwise wait for a writer.
    if (!descriptor_.open(path_, O_RDONLY | O_NONBLOCK) || ::fstat(descriptor_.number(), &status) != 0) {
      throw_errno(path_, "cannot be opened");
    }
    if (!S_ISREG(status.st_mode)) throw_file_error(path_, "is not a regular file");
    version_ = {status.st_ino, status.st_size, status.st_mtime};
  }

  const std::string& path() const { return path_; }
  Index size() const { return version_.size; }
  FileVersion version() const { return version_; }

  void read(Index position, Index bytes, void* out) const {
    for (Index done = 0; done < bytes;) {
      const Index got = ::pread(descriptor_.number(), static_cast<char*>(out) + done,
                                to_size(lesser(bytes - done, Index{1} << 30)), position + done);
      if (got == 0) throw_file_error(path_, "was cut short while it was being read");
      if (got < 0 && errno != EINTR) throw_errno(path_, "cannot be read");
      done += greater(got, 0);
    }
  }

  std::string read_text(Index position, Index bytes) const {
    std::string text(to_size(bytes), '\0');
    read(position, bytes, text.data());
    return text;
  }

  // A clone made without Git LFS has a few lines of text in place of each large file.
  void refuse_lfs_pointer() const {
    const std::string start = read_text(0, lesser(size(), 256));
    if (start.starts_with("version ") && start.find("\noid sha256:") != std::string::npos) {
      throw_file_error(path_, "is a Git LFS pointer, not the data; run `git lfs pull` in its repository");
    }
  }

 private:
  std::string path_;
  FileDescriptor descriptor_;
  FileVersion version_;
};

// A file that several ranks may have open at once, each writing its own parts.
class OutputFile {
 public:
  // `flags` adds to O_WRONLY. Messages call a temporary file by the name that it will get.
  OutputFile(const std::string& path, int flags, const std::string& known_as = "")
      : path_(known_as.empty() ? path : known_as) {
    if (descriptor_.open(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | flags)) return;
    const bool is_unseen = errno == ENOENT && (flags & O_CREAT) == 0;
    throw_errno(path_, is_unseen ? "must be on a file system that all ranks share" : "cannot be written");
  }

  void resize(Index bytes) const {
    if (::ftruncate(descriptor_.number(), bytes) != 0) throw_errno(path_, "cannot be written");
  }

  void write(Index position, const void* data, Index bytes) const {
    for (Index done = 0; done < bytes;) {
      const Index put = ::pwrite(descriptor_.number(), static_cast<const char*>(data) + done,
                                 to_size(lesser(bytes - done, Index{1} << 30)), position + done);
      if (put < 0 && errno != EINTR) throw_errno(path_, "cannot be written");
      done += greater(put, 0);
    }
  }

  // Returns once the data is on the disk.
  void finish() {
    if (::fsync(descriptor_.number()) != 0 || !descriptor_.close()) throw_errno(path_, "cannot be written");
  }

 private:
  std::string path_;
  FileDescriptor descriptor_;
};

// Until commit() succeeds, the path keeps its old contents. The new ones go in through an OutputFile.
class ReplacementFile {
 public:
  explicit ReplacementFile(std::string path) : path_(std::move(path)) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    // A rename would put a plain file in place of a device or a link, instead of writing to it.
    const bool exists = fs::exists(path_, ignored);
    if (exists && !fs::is_regular_file(path_, ignored)) throw_file_error(path_, "exists and is not a regular file");
    target_ = exists ? fs::canonical(path_, ignored).string() : path_;
    const std::string stem = (fs::path(target_).parent_path() / ".typeshard-").string() + std::to_string(::getpid());
    for (int attempt = 0;; ++attempt) {
      temporary_ = stem + '-' + std::to_string(attempt);
      if (descriptor_.open(temporary_, O_WRONLY | O_CREAT | O_EXCL)) break;
      if (errno != EEXIST) throw_errno(path_, "cannot be created");
    }
  }
  ReplacementFile(const ReplacementFile&) = delete;
  ReplacementFile& operator=(const ReplacementFile&) = delete;
  ~ReplacementFile() {
    if (!temporary_.empty()) ::unlink(temporary_.c_str());
  }

  // Of the file that is being written, in the target's folder.
  const std::string& temporary_path() const { return temporary_; }

  void commit() {
    if (::fsync(descriptor_.number()) != 0 || !descriptor_.close() ||
        std::rename(temporary_.c_str(), target_.c_str()) != 0) {
      throw_errno(path_, "cannot be written");
    }
    temporary_.clear();
  }

 private:
  std::string path_;
  std::string target_;
  std::string temporary_;
  FileDescriptor descriptor_;
};

}  // namespace typeshard::detail
