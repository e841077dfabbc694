#include "cli/git.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

// Reads both pipes to their ends, and closes them.
std::array<std::string, 2> Drain(int output, int errors) {
  std::array<pollfd, 2> pipes = {{{output, POLLIN}, {errors, POLLIN}}};
  std::array<std::string, 2> texts;
  std::array<char, 65536> buffer{};
  while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
    if (poll(pipes.data(), pipes.size(), -1) < 0) continue;
    for (size_t i = 0; i < pipes.size(); ++i) {
      if (pipes[i].revents == 0) continue;
      const ssize_t count = read(pipes[i].fd, buffer.data(), buffer.size());
      if (count > 0) {
        texts[i].append(buffer.data(), count);
      } else if (count == 0 || errno != EINTR) {
        close(std::exchange(pipes[i].fd, -1));
      }
    }
  }
  return texts;
}

}  // namespace

absl::StatusOr<GitResult> RunGit(const std::string& folder,
                                 const std::vector<std::string>& arguments) {
  std::vector<std::string> words = {"git", "-C", folder, "--literal-pathspecs"};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv, variables;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view name(*each, std::strcspn(*each, "="));
    if (name != "GIT_DIR" && name != "GIT_WORK_TREE" &&
        !name.ends_with("_PATHSPECS"))
      variables.push_back(*each);
  }
  argv.push_back(nullptr);
  variables.push_back(nullptr);

  const auto failure = [](int error) {
    return absl::UnavailableError(
        absl::StrCat("cannot run git: ", std::strerror(error)));
  };
  std::array<int, 2> output{}, errors{};
  if (pipe2(output.data(), O_CLOEXEC) != 0 ||
      pipe2(errors.data(), O_CLOEXEC) != 0)
    return failure(errno);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null",
                                   O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors[1], STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, "git", &actions, nullptr, argv.data(),
                                 variables.data());
  posix_spawn_file_actions_destroy(&actions);
  close(output[1]);
  close(errors[1]);
  auto [text, complaint] = Drain(output[0], errors[0]);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) < 0)
    return failure(error != 0 ? error : errno);
  return GitResult{WIFEXITED(status) ? WEXITSTATUS(status) : 128,
                   std::move(text),
                   Printable(complaint.substr(0, complaint.find('\n')))};
}

}  // namespace pipeloom::cli
