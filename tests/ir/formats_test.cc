#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_replace.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/verifier.h"
#include "support/text.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

namespace fs = std::filesystem;
using std::string_view_literals::operator""sv;

std::string AsCsv(std::string_view bytes) {
  return Must(
      SerializeSchedule(Must(ParseSchedule(bytes)), ScheduleFormat::kCsv));
}

std::string Widened(std::string_view ascii, int width, bool big_endian) {
  std::string bytes;
  for (char c : ascii) {
    std::string unit(width, '\0');
    (big_endian ? unit.back() : unit.front()) = c;
    bytes += unit;
  }
  return bytes;
}

constexpr char kClean[] = "0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0,1B0,1F1,1I1,1W1\n";

TEST(CsvTest, ReadsFilesAsPeopleSaveThem) {
  const std::string a = "0F0,(0F1;0B0)OVERLAP_F_B,0B1",
                    b = "1F0,1B0,1F1,1I1,1W1";
  const auto with = [](const char* from, const char* to) {
    return absl::StrReplaceAll(kClean, {{from, to}});
  };
  const std::string files[] = {
      a + "\n" + b,
      "\xEF\xBB\xBF" + std::string(kClean),
      "\xFF\xFE" + Widened(kClean, 2, false),
      "\xFE\xFF" + Widened(kClean, 2, true),
      Widened(kClean, 2, false),
      Widened(kClean, 4, true),
      with("\n", "\r\n"),
      with("\n", "\r"),
      with("\n", ",,,\n\n , ,\n"),
      with("\n", " # why, and 0F9\n# 0F0,0F1\n"),
      with(",", ";"),
      with(",", "\t"),
      with(",", " | "),
      with(",", " ,\xC2\xA0"),
      with(",", ",,"),
      with("1F0", "\"1F0\""),
      with("1F0", " \" 1F0 \" "),
      with("1F0", "1 f 0"),
      with("(0F1;0B0)OVERLAP_F_B", "( 0f1 ; 0b0 ) overlap_f_b"),
      "sep=;\n" + with(",", ";"),
      "1F1B\n" + std::string(kClean),
      "1f1b schedule, 2 ranks,7B,8xH100,caf\xE9\n\n" + std::string(kClean),
      "\"A title\non two lines, with \"\"quotes\"\"\"\n" + std::string(kClean),
      "\"An open quote\n" + std::string(kClean),
      "rank,step 0,step 1\nRank 0," + a + "\nrank_1," + b,
      ",0,1,2\n0," + a + "\n1," + b,
      "GPU 1: " + a + "\nGPU 2: " + b,
      "Rank 0\n" + a + "\nRank 1\n" + b,
      std::string(kClean) + "\x1A",
      "0F0,(0F1;0BW0)OVERLAP_F_B,0BW1\n1F0,1BW0,1F1,1B1,1W1",
  };
  for (const std::string& file : files) {
    SCOPED_TRACE(file);
    ASSERT_OK(ParseSchedule(file));
    EXPECT_EQ(AsCsv(file), kClean);
  }
}

TEST(CsvTest, TellsTheOlderDialectByABWithItsOwnW) {
  EXPECT_EQ(AsCsv("0F0,0B0,0W0"), "0F0,0I0,0W0\n");
  EXPECT_EQ(AsCsv("0F0,0F1,0B0,0W1"), "0F0,0F1,0B0,0W1\n");
  EXPECT_EQ(AsCsv("0F0,0F1,0BW0,0I1,0W1"), "0F0,0F1,0B0,0I1,0W1\n");
}

TEST(CsvTest, HandsWarningsToTheCallerAndPrintsNone) {
  const std::string path =
      testing::TempDir() + "skipped-" + std::to_string(getpid()) + ".csv";
  ASSERT_OK(WriteFile(path, "0F0,0B0\nthe end\n"));
  std::vector<std::string> warnings;
  testing::internal::CaptureStderr();
  EXPECT_OK(ReadSchedule(path));
  EXPECT_OK(ReadSchedule(path, &warnings));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_THAT(warnings, testing::ElementsAre(testing::StartsWith(
                            path + ":2:1: this row holds no action")));
  fs::remove(path);
}

TEST(CsvTest, NamesThePlaceAndTheCause) {
  constexpr struct {
    std::string_view bytes, error;
  } kCases[] = {
      {"", "the file is empty"},
      {"title\n,,\n", "holds no action"},
      {"0F0,0F1x", R"(line 1, column 5: "0F1x" is not an action: "x" follows)"},
      {"0F0\r\n1F0x", "line 2, column 1"},
      {"0F0x\n1F0", "line 1, column 1"},
      {"\xC2\xA0"
       "0F0,?",
       "line 1, column 6"},
      {"0F0,0X1", "\"X\" is not a kind"},
      {"0F0,0F", "lacks a microbatch"},
      {"0F0,F1", "lacks a stage"},
      {"0F0,0F-1", "lacks a microbatch"},
      {"0F0,0F1.0", "\".0\" follows"},
      {"0F0,0UNSHARD1", "\"1\" follows"},
      {"0F1 0", "column 5: \"0\" is not an action"},
      {"0F0\nRank 1,,,\n", "heads no row"},
      {"Rank 0\n0F0\nRank 1\nRank 2\n1F0", "line 3"},
      {"0F0,None", "empty for an idle slot"},
      {"0F0,#0F1,0F2", "\"#0F1\" is not an action"},
      {"0F0\n#REF!,1F0", "\"#REF!\" is not an action"},
      {"0F0\n\"1F0,1F1\"", "several cells are quoted as one"},
      {"(0F1\t0B0)OVERLAP_F_B", "cut in two at its semicolon"},
      {"0F0\n\"1F0", "has a quote"},
      {"(0B0;0F1)OVERLAP_F_B", "a forward and then a B or an I"},
      {"(0F1;0W0)OVERLAP_F_B", "a forward and then a B or an I"},
      {"(0F1;0B0)", "a forward and then a B or an I"},
      {"0F0,0SEND_F0@2", "CSV holds chains only"},
      {"0F2000000000", "past the limit"},
      {"99999999999999999999F0", "past the limit"},
      {"0F0,0BW0,0B1,0I2", "\"0B1\" is ambiguous"},
      {"Rank 1,1F0\nRank 0,0F0", "the label \"Rank 0\" is on row 2"},
      {"Rank 0,Rank 1\n0F0,\n,1F0", "transpose"},
      {"0F0,\0,0F1,0F2"sv, "NUL byte"},
      {"\xFF\xFE"
       "0\0F"sv,
       "cut off"},
      {"\xFF\xFE"
       "0\0\x3D\xD8"sv,
       "cut off"},
      {"0\0F\0\0\0"sv, "NUL byte"},
      {"\0\0\xFE\xFF\0\x11\0\0"sv, "UTF-32 text, but is cut off or damaged"},
      {"PK\3\4", "save it as CSV"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.bytes);
    EXPECT_THAT(ParseSchedule(c.bytes), FailsWith(c.error));
  }
}

TEST(CsvTest, WritesNothingThatReadsBackAsAnotherSchedule) {
  const auto write = [](const Schedule& schedule) {
    return SerializeSchedule(schedule, ScheduleFormat::kCsv);
  };
  Schedule schedule = Must(ParseSchedule("0F0,0B0"));
  schedule.num_microbatches = 2;
  EXPECT_THAT(write(schedule), FailsWith("number of microbatches"));
  schedule.num_microbatches = 1;
  schedule.rows[0].push_back(Action::W(0, 0));
  EXPECT_THAT(write(schedule), FailsWith("a B and a W"));
  schedule.rows[0].back() = Action::F(-1, 0);
  EXPECT_THAT(write(schedule), FailsWith("malformed"));
}

TEST(CsvTest, PyTorchsFilesPrintBackToTheSameActions) {
  if (!test::PyTorchSchedules()) GTEST_SKIP() << "the build has no PyTorch";
  int files = 0;
  for (const auto& entry : fs::directory_iterator(*test::PyTorchSchedules())) {
    SCOPED_TRACE(entry.path());
    const std::string bytes = Must(ReadFile(entry.path().string()));
    std::string cells = "\n" + absl::StrReplaceAll(bytes, {{"\r", ""}});
    while (absl::StrReplaceAll({{",,", ","}, {"\n,", "\n"}, {",\n", "\n"}},
                               &cells) > 0) {
    }
    EXPECT_EQ(AsCsv(bytes), cells.substr(1));
    if (!entry.path().string().ends_with("_deferred.csv")) {
      EXPECT_OK(Verify(Must(ParseSchedule(bytes))));
    }
    ++files;
  }
  EXPECT_GT(files, 0);
}

// What the files in tests/ir/stored hold. They are never written again.
Schedule StoredSchedule() {
  return {
      .name = "stored",
      .num_microbatches = 2,
      .placement = {0, 1, 0},
      .skips = {{0, 2}},
      .rows = {{Action::Sharding(ActionKind::kUnshard, 0), Action::F(0, 1),
                Action::Send({0, 2, 1}),
                Action::Overlap(Action::F(2, 1), Action::I(0, 0))},
               {Action::Recv({2, 1, 0}), Action::B(1, 0), Action::W(1, 1)}}};
}

Plan StoredPlan() {
  Plan plan{.name = "stored",
            .num_microbatches = 2,
            .placement = {0, 1, 0},
            .skips = {{0, 2}},
            .sends_shapes = true};
  plan.ranks = {{.num_events = 3, .num_slots = 4}, {}};
  for (int kind = 0; kind <= static_cast<int>(StepKind::kRelease); ++kind) {
    plan.ranks[0].steps.push_back(
        {static_cast<StepKind>(kind), static_cast<StreamId>(kind % 2),
         kind == 4, kind - 1,
         kind < 5 ? Action::Send({0, 2, kind}) : Action{}});
  }
  for (int kind = 0; kind <= static_cast<int>(CollectiveKind::kReplicaLoss);
       ++kind) {
    plan.collectives.push_back(
        {static_cast<CollectiveKind>(kind), kind - 1, {0, 1}});
  }
  return plan;
}

std::string Stored(const char* name) {
  return (SourceDir() / "tests/ir/stored" / name).string();
}

TEST(StoredFormTest, FilesOfVersion1Open) {
  for (const char* name : {"schedule_v1.json", "schedule_v1.binpb"}) {
    const Schedule schedule = Must(ReadSchedule(Stored(name)));
    EXPECT_TRUE(schedule == StoredSchedule()) << name;
    EXPECT_EQ(schedule.name, "stored");
  }
  for (const char* name : {"plan_v1.json", "plan_v1.binpb"})
    EXPECT_TRUE(Must(ReadPlan(Stored(name))) == StoredPlan()) << name;
}

TEST(StoredFormTest, PlansRoundTrip) {
  for (PlanFormat format : {PlanFormat::kJson, PlanFormat::kProto}) {
    const std::string bytes = Must(SerializePlan(StoredPlan(), format));
    EXPECT_TRUE(Must(ParsePlan(bytes)) == StoredPlan());
    EXPECT_THAT(ParseSchedule(bytes), FailsWith("holds a \"pipeloom.plan\""));
    EXPECT_THAT(ParsePlan(bytes.substr(0, bytes.size() - 3)), FailsWith(""));
  }
}

TEST(StoredFormTest, RefusesWhatItDoesNotKnow) {
  const std::string json = Must(ReadFile(Stored("schedule_v1.json")));
  const auto with = [&](const char* from, const char* to) {
    return ParseSchedule(absl::StrReplaceAll(json, {{from, to}}));
  };
  EXPECT_THAT(with("\"version\": 1", R"("version": 3, "novelty": [1])"),
              FailsWith("format version 3, which is newer"));
  EXPECT_THAT(with("\"version\": 1,", ""), FailsWith("no format version"));
  EXPECT_THAT(with("\"skips\"", "\"skip\""), FailsWith("skip"));
  EXPECT_THAT(with("\"name\"", "\"version\""), FailsWith("appears twice"));
  EXPECT_THAT(with("\"name\":", "\"name\""), FailsWith("line 4, column"));
  EXPECT_THAT(with("1B0", "1B0x"), FailsWith("\"1B0x\" is not an action"));
  EXPECT_THAT(with("1B0", "1BW0"), FailsWith("older PyTorch"));
  EXPECT_THAT(ParseSchedule(std::string(1000, '[')), FailsWith("nested"));

  std::string binary = Must(ReadFile(Stored("schedule_v1.binpb")));
  EXPECT_THAT(ParseSchedule(binary + "\x78\x01"), FailsWith("has fields"));
  EXPECT_THAT(ParseSchedule(binary.substr(0, binary.size() - 1)),
              FailsWith("cut off"));
  binary[binary.find('\x10') + 1] = 9;
  EXPECT_THAT(ParseSchedule(binary + "\x78\x01"), FailsWith("version 9"));
}

TEST(CostsTest, ReadsFilesAsPeopleSaveThem) {
  const Costs expected{.forward = 18.5,
                       .backward_input = {0.1, 25},
                       .comm = 0.6,
                       .memory_input = 0.25,
                       .memory_weight = -1.25};
  const std::string text =
      "{\"forward\": \" 18.5\",\r\n\"backward_input\": [\"1e-1\", 25],\r\n"
      "\"comm\": 0.6, \"memory_input\": 0.25}\r\n";
  for (const std::string& bytes :
       {text, "\xEF\xBB\xBF" + text, "\xFF\xFE" + Widened(text, 2, false),
        SerializeCosts(expected)}) {
    EXPECT_TRUE(Must(ParseCosts(bytes)) == expected) << bytes;
  }
}

TEST(ScheduleFileTest, JsonBehindACommentOrAFenceIsNotReadAsCsv) {
  for (const std::string before : {"// mine\n", "```json\n"}) {
    EXPECT_THAT(ParseSchedule(
                    before + "{\"format\": \"pipeloom.schedule\",\n\"0F0\"\n}"),
                FailsWith("not valid JSON"));
  }
}

TEST(CostsTest, NamesTheCause) {
  constexpr struct {
    std::string_view bytes, error;
  } kCases[] = {
      {R"({"foward": 1})", R"(unknown key "foward"; did you mean "forward"?)"},
      {R"({"Comm": 1})", R"(did you mean "comm"?)"},
      {R"({"latency": 1})", "the keys are forward, backward_input"},
      {R"({"comm": 1, "comm": 2})", "appears twice"},
      {R"({"comm": [1]})", "must be a number"},
      {R"({"forward": "1,5"})", "decimal point"},
      {R"({"forward": "nan"})", "must be a number"},
      {R"({"forward": [1, null]})", "\"forward\" of stage 1 must be a number"},
      {R"({"forward": true})", "must be a number"},
      {R"({"forward": []})", "empty list"},
      {R"({"forward": [1, -2]})", "of stage 1 is -2, which is a negative time"},
      {R"({"forward": 1e200})", "too large"},
      {R"({"forward": 1e999})", "not valid JSON"},
      {R"({"forward": [1], "memory_input": [1, 2]})", "lists 1 stages"},
      {R"({"version": 3, "new": 1})", "format version 3"},
      {"{\n\"forward\": 1,\n}", "line 3, column 1"},
      {R"({"\udc00": 1})", "not valid JSON"},
      {"[1]", "expected a JSON object"},
      {"", "the file is empty"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.bytes);
    EXPECT_THAT(ParseCosts(c.bytes), FailsWith(c.error));
  }
}

TEST(TextTest, DecodesAndCleans) {
  EXPECT_EQ(Must(DecodeText(std::string("\xFF\xFE\xE9\0\x3D\xD8\x00\xDE"sv))),
            "é😀");
  EXPECT_EQ(Printable("é\x1B[1m\xC2\x9B\xFF😀"), "é�[1m���😀");
}

TEST(FilesTest, ReplacesAFileWholeOrNotAtAll) {
  const fs::path folder = fs::temp_directory_path() /
                          ("pipeloom-files-" + std::to_string(getpid()));
  fs::create_directories(folder);
  const std::string file = folder / "file", link = folder / "link";
  ASSERT_OK(WriteFile(file, "old"));
  fs::permissions(file, fs::perms::owner_all);
  fs::create_symlink("file", link);
  ASSERT_OK(WriteFile(link, "newer"));
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_all);
  EXPECT_EQ(Must(ReadFile(file, 5)), "newer");
  EXPECT_THAT(ReadFile(file, 4), FailsWith("larger than the limit"));
  EXPECT_THAT(ReadFile("/dev/zero", 1 << 20), FailsWith("larger than"));
  EXPECT_THAT(ReadFile(folder.string()), FailsWith("directory"));
  EXPECT_TRUE(absl::IsNotFound(ReadFile(file + "2").status()));
  EXPECT_THAT(WriteFile(file + "2/x", ""), FailsWith("cannot write"));
  EXPECT_EQ(fs::remove_all(folder), 3);
}

}  // namespace
}  // namespace pipeloom::test
