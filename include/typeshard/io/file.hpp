// POSIX file I/O (positioned reads and writes, locks, atomic replacement), with errors that name the file.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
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
#include "typeshard/io/checksum.hpp"

namespace typeshard::detail {

[[noreturn]] inline void throw_file_error(const std::string& file, const std::string& problem) {
  throw Error("typeshard: " + file + ": " + problem);
}

[[noreturn]] inline void throw_errno(const std::string& file, const char* problem) {
  const int code = errno;
  throw_file_error(file, problem + (": " + std::generic_category().message(code)));
}

// Makes text from a file safe for an error message: truncated, and without control characters.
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

// Detects that a file has been modified, or replaced by another of the same name.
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
                                to_size(min(bytes - done, Index{1} << 30)), position + done);
      if (got == 0) throw_file_error(path_, "was cut short while it was being read");
      if (got < 0 && errno != EINTR) throw_errno(path_, "cannot be read");
      done += max(got, 0);
    }
  }

  std::string read_text(Index position, Index bytes) const {
    std::string text(to_size(bytes), '\0');
    read(position, bytes, text.data());
    return text;
  }

  // A clone made without Git LFS has a few lines of text in place of each large file.
  void refuse_lfs_pointer() const {
    const std::string start = read_text(0, min(size(), 256));
    if (start.starts_with("version ") && start.find("\noid sha256:") != std::string::npos) {
      throw_file_error(path_, "is a Git LFS pointer, not the data; run `git lfs pull` in its repository");
    }
  }

 private:
  std::string path_;
  FileDescriptor descriptor_;
  FileVersion version_;
};

// Several ranks may have the file open at once, each writing its own byte ranges.
class OutputFile {
 public:
  // `flags` is added to O_WRONLY. `known_as` replaces `path` in messages: a temporary file's final name.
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
                                 to_size(min(bytes - done, Index{1} << 30)), position + done);
      if (put < 0 && errno != EINTR) throw_errno(path_, "cannot be written");
      done += max(put, 0);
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

// An exclusive lock, released when its process exits. The lock file exists while the lock is held, and stays if the
// holder is killed. It is separate from the data because NFS can lock only a file that is open for writing, and under
// SMB a lock on the data would keep the other ranks out.
class LockFile {
 public:
  ~LockFile() { unlock(); }

  // Returns false if the lock is already held. `known_as` names the guarded file in errors.
  bool try_lock(const std::string& path, const std::string& known_as) {
    for (struct stat named{}, opened{};;) {
      const bool is_new = descriptor_.open(path, O_WRONLY | O_CREAT | O_EXCL);
      if (!is_new && errno != EEXIST) throw_errno(known_as, "cannot be created");
      if (!is_new && !descriptor_.open(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK)) {
        // `cp -rs` turns another folder's lock file into a symbolic link.
        if (errno == ENOENT || (errno == ELOOP && ::unlink(path.c_str()) == 0)) continue;
        return false;
      }
      // On a file system without locks, the file's existence is the lock.
      if (::flock(descriptor_.number(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !is_new)) return false;
      if (::fstat(descriptor_.number(), &opened) != 0) throw_errno(known_as, "cannot be created");
      // The last holder may have removed the file since it was opened.
      if (::lstat(path.c_str(), &named) != 0 || named.st_ino != opened.st_ino) continue;
      path_ = path;
      return true;
    }
  }

  void unlock() {
    if (!path_.empty()) ::unlink(path_.c_str());
    path_.clear();
    descriptor_.close();
  }

 private:
  std::string path_;
  FileDescriptor descriptor_;
};

// Replaces a file atomically: write `temporary_path()` through an OutputFile, then `commit()`. A symbolic link is
// replaced rather than followed, since it may point to a base model or a blob of the Hugging Face cache.
class ReplacementFile {
 public:
  explicit ReplacementFile(std::string path) : path_(std::move(path)) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    // A rename would put a plain file in place of a device, instead of writing to it.
    const bool exists = fs::exists(path_, ignored);
    if (exists && !fs::is_regular_file(path_, ignored)) throw_file_error(path_, "exists and is not a regular file");
    // Links such as /dev/stdout are the system's names for a file that the user has opened.
    const std::string folder = fs::canonical(fs::absolute(path_, ignored).parent_path(), ignored).string();
    const fs::path target = folder == "/dev" || folder.starts_with("/proc/") ? fs::canonical(path_, ignored) : "";
    target_ = target.empty() ? path_ : target.string();

    // The temporary name is derived from the target's, so that the next write removes what a killed write left.
    fs::path stem = target_;
    stem.replace_filename(".typeshard-" + hexadecimal(checksum_of(stem.filename().string())));
    std::string name;
    for (int writer = 0; name.empty() || !lock_.try_lock(name + ".lock", path_); ++writer) {
      name = stem.string() + '-' + std::to_string(writer);
    }
    ::unlink(name.c_str());
    if (!descriptor_.open(name, O_WRONLY | O_CREAT | O_EXCL)) throw_errno(path_, "cannot be created");
    temporary_ = name;
  }
  ~ReplacementFile() {
    if (!temporary_.empty()) ::unlink(temporary_.c_str());
  }

  // In the same folder as the target.
  const std::string& temporary_path() const { return temporary_; }

  void commit() {
    if (::fsync(descriptor_.number()) != 0 || !descriptor_.close() ||
        std::rename(temporary_.c_str(), target_.c_str()) != 0) {
      throw_errno(path_, "cannot be written");
    }
    temporary_.clear();
    lock_.unlock();
  }

 private:
  std::string path_;
  std::string target_;
  std::string temporary_;
  LockFile lock_;
  FileDescriptor descriptor_;
};

}  // namespace typeshard::detail
