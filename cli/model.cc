#include "cli/model.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cli/common.h"
#include "cli/split_files.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/layout.h"
#include "pipeloom/ir/status_macros.h"
#include "support/text.h"

namespace pipeloom::cli {

void AddModelFlags(CLI::App& app, Settings& settings) {
  const auto add = [&](const std::string& key, const char* type,
                       const char* help) {
    app.add_option_function<std::string>(
           "--" + key,
           [&settings, key](const std::string& text) { settings[key] = text; },
           help)
        ->type_name(type)
        ->check(RefuseEmpty);
  };
  add("costs", "FILE", kCostsHelp);
  add("layers", "FILE",
      "Costs per layer, as `pipeloom estimate` or a profile gives");
  add("split", "FILE",
      "Each stage's layers, as `pipeloom tune` writes; the default is even");
  add("layout", "TEXT",
      "The same as Megatron writes it, such as 'Ett|(ttt|)*6,ttL'");
  app.add_flag_callback(
      "--recompute", [&settings] { settings["recompute"] = "true"; },
      "With --layers: every stage recomputes");
}

std::vector<std::string> FilesOf(const Settings& settings) {
  std::vector<std::string> files;
  for (const char* key : kModelFiles) {
    if (settings.contains(key)) files.push_back(settings.at(key));
  }
  return files;
}

std::string NameOfSetting(const std::string& key, bool is_flag) {
  return is_flag ? "--" + absl::StrReplaceAll(key, {{"_", "-"}}) : Quoted(key);
}

void WarnOfUnusedSplit(const LayeredModel& model, const std::string& source) {
  const std::string ranges = RangesBeside(source);
  std::error_code ignored;
  if (model.split || !std::filesystem::is_regular_file(ranges, ignored)) return;
  Warn(absl::StrCat("the layers are split evenly; for the split of ",
                    Printable(source), ", add --split ", Printable(ranges)));
}

absl::StatusOr<Costs> Model::CostsOf(const Schedule& schedule,
                                     const std::string& source) const {
  if (!layered) return costs;
  WarnOfUnusedSplit(*layered, source);
  return StageCosts(*layered, schedule);
}

absl::StatusOr<Model> Model::Load(const Settings& settings, bool are_flags) {
  const auto refuse = [&](const char* key, const char* verb,
                          const char* other) {
    return absl::InvalidArgumentError(absl::StrCat(
        NameOfSetting(key, are_flags), verb, NameOfSetting(other, are_flags)));
  };
  for (const auto& [one, other] :
       {std::pair("costs", "layers"), {"split", "layout"}}) {
    if (settings.contains(one) && settings.contains(other))
      return refuse(one, " excludes ", other);
  }
  Model model;
  if (!settings.contains("layers")) {
    for (const char* key : {"split", "layout", "recompute"}) {
      if (settings.contains(key)) return refuse(key, " needs ", "layers");
    }
    if (settings.contains("costs")) {
      PIPELOOM_ASSIGN_OR_RETURN(model.costs, ReadCosts(settings.at("costs")));
    }
    return model;
  }
  LayeredModel& layered = model.layered.emplace();
  PIPELOOM_ASSIGN_OR_RETURN(layered.layers,
                            ReadLayerCosts(settings.at("layers")));
  if (settings.contains("split")) {
    PIPELOOM_ASSIGN_OR_RETURN(layered.split,
                              ReadLayerSplit(settings.at("split")));
  }
  if (settings.contains("layout")) {
    PIPELOOM_ASSIGN_OR_RETURN(
        layered.split, ParseLayout(settings.at("layout"), layered.layers));
  }
  if (const auto given = settings.find("recompute"); given != settings.end()) {
    layered.recompute = given->second == "true";
    if (!layered.recompute && given->second != "false")
      return absl::InvalidArgumentError("\"recompute\" must be true or false");
  }
  return model;
}

}  // namespace pipeloom::cli
