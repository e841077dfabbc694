// Shell completion. Each shell's script only passes the command line to
// "pipeloom completion --suggest", which answers from the declared flags.

#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/registry.h"

namespace pipeloom::cli {
namespace {

constexpr char kBash[] = R"sh(_pipeloom() {
  local word help words=()
  COMPREPLY=()
  # Bash splits --format=json into three words.
  for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
    [[ $word == = ]] || words+=("$word")
  done
  [[ ${COMP_WORDS[COMP_CWORD]} != = ]] || words+=("")
  while IFS=$'\t' read -r word help; do
    if [[ $word == :files ]]; then
      compopt -o filenames 2>/dev/null
      mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "${words[-1]}")
    else
      COMPREPLY+=("$word")
    fi
  done < <(printf '%s\n' "${words[@]}" | "$1" completion --suggest 2>/dev/null)
  if [[ ${#COMPREPLY[@]} -eq 1 && ${COMPREPLY[0]} == *:p= ]]; then
    compopt +o filenames -o nospace 2>/dev/null
  fi
  return 0
}
complete -F _pipeloom pipeloom
)sh";

constexpr char kZsh[] = R"sh(#compdef pipeloom
_pipeloom() {
  local line entry
  local -a whole open
  for line in ${(f)"$(print -rl -- "${(@)words[2,CURRENT]}" | $words[1] completion --suggest 2>/dev/null)"}; do
    entry=${${line//:/\\:}/$'\t'/:}
    case $line in
      :files) _files ;;
      *:p=$'\t'*) open+=($entry) ;;
      *) whole+=($entry) ;;
    esac
  done
  _describe pipeloom whole -- open -S ''
  (( compstate[nmatches] > 0 ))
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
  _pipeloom "$@"
else
  compdef _pipeloom pipeloom
fi
)sh";

constexpr char kFish[] = R"sh(function __pipeloom_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    for line in (printf '%s\n' $words[2..] "$current" | $words[1] completion --suggest 2>/dev/null)
        if test "$line" = :files
            __fish_complete_path "$current"
        else
            printf '%s\n' $line
        end
    end
end
complete -c pipeloom -f -a '(__pipeloom_complete)'
)sh";

// The lines that answer a shell: "WORD<tab>HELP", or ":files" for file names.
class Suggestions {
 public:
  explicit Suggestions(std::string typed) : typed_(std::move(typed)) {}

  void Add(const std::string& word, const std::string& help) {
    if (!absl::StartsWith(word, typed_)) return;
    absl::StrAppend(&lines_, word, "\t", help.substr(0, help.find('\n')), "\n");
  }

  // The type's name is such as "FILE", or "FORMAT:{text,json}" for a choice.
  void AddValuesOf(const CLI::Option& option) {
    const std::string type = option.get_type_name();
    const size_t open = type.find('{');
    if (open != std::string::npos) {
      const std::vector<std::string> choices =
          absl::StrSplit(type.substr(open + 1, type.find('}') - open - 1), ',');
      for (const std::string& choice : choices) Add(choice, "");
      return;
    }
    if (option.get_name() == "SCHEDULE") {
      for (const Generator* generator : Registry::Global().List()) {
        Add(generator->name + ":p=", generator->summary);
      }
    }
    if (option.get_positional() || absl::StartsWith(type, "FILE") ||
        absl::StartsWith(type, "FOLDER")) {
      lines_ += ":files\n";
    }
  }

  const std::string& lines() const { return lines_; }

 private:
  std::string typed_;
  std::string lines_;
};

// `words` follow the program's name, and the last is the one being typed.
std::string Suggest(const CLI::App& root, std::vector<std::string> words) {
  if (words.empty()) words.emplace_back();
  const std::string typed = words.back();
  words.pop_back();

  const auto all = [](const CLI::App*) { return true; };
  const CLI::App* app = &root;
  const CLI::Option* awaits_value = nullptr;
  for (const std::string& word : words) {
    if (awaits_value != nullptr) {
      awaits_value = nullptr;
    } else if (absl::StartsWith(word, "-")) {
      const CLI::Option* option = app->get_option_no_throw(word);
      if (option != nullptr && option->get_items_expected_min() > 0) {
        awaits_value = option;
      }
    } else {
      for (const CLI::App* command : app->get_subcommands(all)) {
        if (command->check_name(word)) app = command;
      }
    }
  }

  Suggestions suggestions(typed);
  if (awaits_value != nullptr) {
    suggestions.AddValuesOf(*awaits_value);
    return suggestions.lines();
  }
  for (const CLI::App* command : app->get_subcommands(all)) {
    suggestions.Add(command->get_name(), command->get_description());
  }
  const bool wants_flag = absl::StartsWith(typed, "-");
  for (const CLI::Option* option : app->get_options()) {
    if (option->get_group().empty()) continue;  // hidden
    if (option->get_positional() && !wants_flag) {
      suggestions.AddValuesOf(*option);
    }
    if (!wants_flag) continue;
    for (const std::string& name : option->get_lnames()) {
      suggestions.Add("--" + name, option->get_description());
    }
  }
  return suggestions.lines();
}

struct CompletionFlags {
  std::string shell;
  bool suggest = false;
};

absl::StatusOr<Exit> Complete(const CLI::App& root,
                              const CompletionFlags& flags) {
  const std::map<std::string, const char*> scripts = {
      {"bash", kBash}, {"zsh", kZsh}, {"fish", kFish}};
  std::string result;
  if (flags.suggest) {
    std::vector<std::string> words;
    for (std::string word; std::getline(std::cin, word);) words.push_back(word);
    result = Suggest(root, std::move(words));
  } else if (scripts.contains(flags.shell)) {
    result = scripts.at(flags.shell);
  } else {
    return absl::InvalidArgumentError("name a shell: bash, zsh or fish");
  }
  PIPELOOM_RETURN_IF_ERROR(Output().Write(result));
  return Exit::kSuccess;
}

}  // namespace

Command AddCompletion(CLI::App& parent) {
  const auto flags = std::make_shared<CompletionFlags>();
  CLI::App& app =
      *parent.add_subcommand("completion", "Print a shell's completion script");
  app.footer("For example: source <(pipeloom completion bash)");
  app.add_option("SHELL", flags->shell)
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
  app.add_flag("--suggest", flags->suggest)->group("");
  return {&app, [&parent, flags] { return Complete(parent, *flags); }};
}

}  // namespace pipeloom::cli
