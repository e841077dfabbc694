#include "pipeloom/ir/layers.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "pipeloom/ir/layers_io.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;
using test::FailsWith;
using test::Must;

// Files as version 1 wrote them. Every later release must read these.
constexpr char kCostsVersion1[] = R"({
  "version": 1,
  "layers": 3,
  "comm": 0.25,
  "forward": [1.0, 2.0, 4.0],
  "backward_input": [0.1, 2.0, 5.0],
  "backward_weight": 3.0,
  "memory_forward": [8.0, 4.0, 2.0],
  "memory_input": -1.0,
  "memory_weight": [-7.0, -3.0, -1.0],
  "memory_checkpoint": [0.5, 1.0, 1.0]
}
)";
constexpr char kSplitVersion1[] =
    R"({"format": "pipeloom.layers", "version": 1, "stages": [
  {"begin": 0, "end": 2, "recompute": true},
  {"begin": 2, "end": 3, "recompute": false}
]}
)";

const LayerCosts kLayers = {
    3,
    {{1, 2, 4}, {0.1, 2, 5}, 3.0, 0.25, {8, 4, 2}, -1.0, {-7, -3, -1}},
    {0.5, 1, 1}};
const LayerSplit kSplit = {{{0, 2, true}, {2, 3, false}}};

TEST(LayersTest, ReadsAndWritesVersion1) {
  EXPECT_EQ(Must(ParseLayerCosts(kCostsVersion1)), kLayers);
  EXPECT_EQ(Json::parse(SerializeLayerCosts(kLayers)),
            Json::parse(kCostsVersion1));
  EXPECT_EQ(Must(ParseLayerSplit(kSplitVersion1)), kSplit);
  EXPECT_EQ(Json::parse(SerializeLayerSplit(kSplit)),
            Json::parse(kSplitVersion1));
}

TEST(LayersTest, CountsLayersFromAnyList) {
  EXPECT_EQ(Must(ParseLayerCosts(R"({"backward_weight": [1, 2]})")).num_layers,
            2);
  EXPECT_EQ(Must(ParseLayerCosts(R"({"layers": 5})")).num_layers, 5);
}

TEST(LayersTest, ARecomputingStageTradesMemoryForAForward) {
  const Costs costs = StageCosts(kLayers, kSplit);
  EXPECT_EQ(costs.forward, PerStage({3, 4}));
  EXPECT_EQ(costs.backward_input, PerStage({2.1 + 3, 5}));
  EXPECT_EQ(costs.backward_weight, PerStage({6, 3}));
  EXPECT_EQ(costs.memory_forward, PerStage({0.5, 2}));
  EXPECT_EQ(costs.memory_input, PerStage({9.5, -1}));
  EXPECT_EQ(costs.memory_weight, PerStage({-10, -1}));
  // Both forwards reach 12.
  EXPECT_EQ(costs.transient_forward, PerStage({11.5, 0}));
  EXPECT_EQ(costs.transient_input, PerStage({2, 0}));
  EXPECT_EQ(costs.comm, 0.25);
}

TEST(LayersTest, ALossIsKeptFromARecomputingStagesForward) {
  const Costs costs =
      StageCosts(Must(ParseLayerCosts(
                     R"({"layers": 2, "memory_forward": 10, "memory_input": 5,
                               "memory_checkpoint": 1, "memory_loss": 4})")),
                 {{{0, 2, true}}});
  EXPECT_EQ(costs.memory_forward, PerStage(std::vector{5.0}));
  EXPECT_EQ(costs.memory_input, PerStage(std::vector{25.0}));
  EXPECT_OK(CheckCosts(costs, 1));
}

TEST(LayersTest, AnEvenSplitGivesTheRemainderToEarlyStages) {
  EXPECT_EQ(EvenSplit(8, 3), (LayerSplit{{{0, 3}, {3, 6}, {6, 8}}}));
}

TEST(LayersTest, NamesThePlaceOfABadCost) {
  constexpr std::pair<const char*, const char*> kCases[] = {
      {"[]", "object"},
      {"{}", "give \"layers\", or a list"},
      {R"({"forward": [1, -2]})",
       "\"forward\" of layer 1 is -2, which is negative"},
      {R"({"forward": [1, "NaN"]})", "\"forward\" of layer 1"},
      {R"({"forward": [1, 2], "memory_input": [0]})",
       "\"memory_input\" has 1 entries, but there are 2 layers"},
      {R"({"forward": [1, 2], "layers": 3})", "\"forward\" has 2 entries"},
      {R"({"layers": 2.5})", "layers is 2.5"},
      {R"({"layers": 2, "comm": -1})", "comm"},
      {R"({"layers": 2, "memory_checkpoint": 1e300})",
       "\"memory_checkpoint\" is 1e+300, which is too large"},
      {R"({"layers": 2, "froward": 1})", "froward"},
      {R"({"version": 3, "novel": 1})", "has format version 3"},
      {R"({"layers": 2, "units": "s, GB"})", "convert the values to"},
      {R"({"layers": 2, "units": 1})", "must be a string"},
      {R"({"layers": 2, "weights": [1, -1]})", "\"weights\" of layer 1 is -1"},
      {R"({"layers": 2, "tied_copy": 1})", "more than its weights"},
      {R"({"layers": 2, "overlap": 2})", "a share from 0 to 1"},
      {R"({"layers": 2, "bandwidth": [1, 2]})", "is a list"},
      {R"({"layers": 2, "ranks_per_node": 1.5})", "not a whole number"},
      {R"({"layers": 2, "memory_loss": 2})", "of which it is a part"},
      {R"({"layers": 3, "kinds": "EtLL"})", "a letter for each of the 3"},
      {R"({"kinds": "EmtL"})", "a letter for each of the 4"},
      {kSplitVersion1, "holds layer ranges"}};
  for (const auto& [text, error] : kCases) {
    EXPECT_THAT(ParseLayerCosts(text), FailsWith(error)) << text;
  }
}

TEST(LayersTest, NamesThePlaceOfABadRange) {
  constexpr std::pair<const char*, const char*> kCases[] = {
      {"[]", "no stages"},
      {"3", "stages must be a list"},
      {R"([{"begin": 1, "end": 2}])", "must begin at layer 0"},
      {R"([{"begin": 0, "end": 2}, {"begin": 2, "end": 2}])",
       "stage 1 has begin 2 and end 2"},
      {R"([{"begin": 0}])", "stage 0: end is missing"},
      {R"([{"begin": 0, "end": 1, "recompute": 1}])", "true or false"}};
  for (const auto& [stages, error] : kCases) {
    const std::string text =
        std::string(R"({"format": "pipeloom.layers", "stages": )") + stages +
        "}";
    EXPECT_THAT(ParseLayerSplit(text), FailsWith(error)) << text;
  }
  EXPECT_THAT(ParseLayerSplit(kCostsVersion1),
              FailsWith("not a file of layer ranges"));
}

}  // namespace
}  // namespace pipeloom
