#include "pipeloom/ir/trace.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "absl/strings/str_replace.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Must;
using ::testing::HasSubstr;

// As version 1 wrote it. Every later release must read this.
constexpr char kVersion1[] = R"json(
{"otherData":{"format":"pipeloom.trace","version":1,"name":"a \"run\"\n","simulated":false,"origin":1700000000000000},
"traceEvents":[
{"ph":"X","pid":1,"tid":5,"cat":"comm","name":"1RECV_F3","ts":0.000,"dur":14.000,"args":{"rank":1,"step":7,"kind":"RECV_F","stage":1,"microbatch":3,"other_stage":0,"peer":0}},
{"ph":"X","pid":1,"tid":2,"cat":"compute","name":"(0F3;2I1)OVERLAP_F_B","ts":1.001,"dur":11.499,"args":{"rank":0,"step":7,"kind":"OVERLAP_F_B","stage":0,"other_kind":"I","microbatch":3,"other_stage":2,"other_microbatch":1}},
{"ph":"X","pid":1,"tid":3,"cat":"comm","name":"0SEND_F3","ts":12.500,"dur":1.500,"args":{"rank":0,"step":7,"kind":"SEND_F","stage":0,"microbatch":3,"other_stage":1,"peer":1,"detail":"f32[4, 8]"}},
{"ph":"X","pid":1,"tid":4,"cat":"comm","name":"the loss","ts":13.000,"dur":7.000,"args":{"rank":0,"step":7}},
{"ph":"i","pid":1,"tid":5,"cat":"message","name":"arrived","ts":13.999,"s":"t"},
{"ph":"s","pid":1,"tid":3,"cat":"message","name":"message","id":3,"ts":12.500},
{"ph":"f","pid":1,"tid":5,"cat":"message","name":"message","id":3,"ts":13.999,"bp":"e"},
{"ph":"C","pid":1,"rank":0,"name":"rank 0 memory","ts":1.001,"args":{"held":0.5}},
)json";

std::string Stored() {
  return std::string(kVersion1) + R"({"ph":"M","pid":0}]})";
}

Trace Sample() {
  const Message message{0, 1, 3};
  const Action pair = Action::Overlap(Action::F(0, 3), Action::I(2, 1));
  constexpr StreamId kComm = StreamId::kComm;
  return {.name = "a \"run\"\n",
          .origin = 1'700'000'000'000'000,
          .spans = {{1, kComm, Action::Recv(message), "", 7, 0, 0, 14},
                    {0, StreamId::kCompute, pair, "", 7, kNone, 1.001, 12.5},
                    {0, kComm, Action::Send(message), "", 7, 1, 12.5, 14,
                     "f32[4, 8]"},
                    {0, kComm, std::nullopt, "the loss", 7, kNone, 13, 20}},
          .memory = {{0, 1.001, 0.5}}};
}

TEST(TraceTest, ReadsVersion1) {
  EXPECT_EQ(Must(ParseTrace(Stored())), Sample());
}

TEST(TraceTest, ReadsWhatWindowsSaves) {
  std::string utf16 = "\xFF\xFE";
  for (char c : Stored()) utf16 += {c, '\0'};
  EXPECT_EQ(Must(ParseTrace(utf16)), Sample());
}

TEST(TraceTest, ReadsNumbersAsOtherToolsWriteThem) {
  const std::string text = absl::StrReplaceAll(
      Stored(), {{":7", ":7.0"}, {":7.000", ":7"}, {":12.500", R"(:"12.5")"}});
  EXPECT_EQ(Must(ParseTrace(text)), Sample());
}

TEST(TraceTest, ReadsWhatItWrites) {
  EXPECT_EQ(Must(ParseTrace(TraceToJson(Sample()))), Sample());
  EXPECT_EQ(Must(ParseTrace(TraceToJson({}))), Trace{});
}

// The receive was posted first, and the all-reduce overlaps the send.
TEST(TraceTest, PointsArrowsForwardAndKeepsOverlapsApart) {
  EXPECT_THAT(TraceToJson(Sample()), HasSubstr(kVersion1 + 1));
}

TEST(TraceTest, NamesTheFault) {
  struct Case {
    const char *from, *to, *error;
  };
  constexpr Case kCases[] = {
      {"pipeloom.trace", "other", "not a pipeloom trace"},
      {"]}", "", "not a pipeloom trace"},
      {R"("version":1)", R"("version":2)", "version 2 is newer"},
      {R"("kind":"SEND_F")", R"("kind":"X")", "event 2: unknown kind"},
      {R"("dur":1.500)", R"("dur":-1)", "event 2: it ends before it starts"},
      {R"("rank":1)", R"("rank":-1)", "event 0: rank is out of range"},
      {R"("stage":1)", R"("stage":1e10)", "event 0: stage is out of range"},
      {R"("ts":13.000)", R"("ts":"n/a")", "event 3: ts must be a number"},
      {R"("ts":13.000)", R"("ts":1e308)", "event 3: ts is out of range"},
      {R"("step":7})", R"("step":7.5})", "event 3: step is not a whole"},
      {R"(,"step":7})", "}", "event 3: key 'step' not found"},
      {R"("tid":4)", R"("pid":4)", "\"pid\" appears twice"},
      {R"("tid":4,)", R"("tid":4)", "line 7, column"},
  };
  for (const Case& c : kCases) {
    EXPECT_THAT(ParseTrace(absl::StrReplaceAll(Stored(), {{c.from, c.to}})),
                FailsWith(c.error));
  }
}

TEST(TraceTest, MergesOnTheEarliestClock) {
  const Trace late{.name = "first",
                   .origin = 130,
                   .spans = {{.rank = 0, .start = 1, .end = 2}},
                   .memory = {{0, 1, 5}}};
  const Trace early{.origin = 100,
                    .spans = {{.rank = 1, .start = 3, .end = 4}}};
  const Trace expected{.name = "first",
                       .origin = 100,
                       .spans = {{.rank = 0, .start = 31, .end = 32},
                                 {.rank = 1, .start = 3, .end = 4}},
                       .memory = {{0, 31, 5}}};
  EXPECT_EQ(MergeTraces({late, early}), expected);
}

}  // namespace
}  // namespace pipeloom
