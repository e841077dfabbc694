// Flight records, and diagnosis on records written by hand. Real faults are in
// tests/faults.

#include "flight/diagnose.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>

#include "absl/strings/str_cat.h"
#include "flight/cause.h"
#include "flight/flight_record.h"
#include "flight/writer.h"
#include "pipeloom/ir/files.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Must;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class FlightFileTest : public testing::Test {
 protected:
  ~FlightFileTest() override { std::filesystem::remove_all(folder_); }

  // A record of `count` sends, of which it keeps 7.
  std::unique_ptr<flight::Writer> Write(int rank, int count,
                                        uint64_t run_id = 1) {
    auto writer = Must(flight::Writer::Create({.folder = folder_,
                                               .identity = {.global_rank = rank,
                                                            .rank = rank,
                                                            .members = {0, 1},
                                                            .host = "node\"7",
                                                            .plan_digest = 42},
                                               .dtypes = {"Byte", "Float"},
                                               .capacity = 7,
                                               .note_signals = true}));
    writer->SetRunId(run_id);
    writer->SetReady();
    for (int i = 0; i < count; ++i) {
      writer->Next() = {.step = 3,
                        .start = flight::Now(),
                        .kind = FlightKind::kMessage,
                        .subject_kind = 5,
                        .flags = flight::kTraining,
                        .microbatch = i,
                        .other_stage = 1,
                        .peer = 1,
                        .bytes = 128,
                        .tensors = 1,
                        .dtype = 1,
                        .num_dims = 2,
                        .queue = 300,
                        .dims = {2, 16}};
      writer->End(writer->Commit(), /*enqueued=*/false);
    }
    return writer;
  }

  static void ExpectTwentySends(const FlightRecord& record) {
    EXPECT_EQ(record.identity.host, "node\"7");
    EXPECT_EQ(record.identity.plan_digest, 42);
    EXPECT_EQ(record.failure, absl::InternalError("boom"));
    EXPECT_EQ(record.dropped, 13);
    EXPECT_FALSE(record.cut_off);
    ASSERT_EQ(record.entries.size(), 7);
    const FlightEntry& last = record.entries.back();
    EXPECT_EQ(ToString(last.action), "0SEND_F19");
    EXPECT_EQ(last.payload.first, "Float[2, 16]");
    EXPECT_EQ(last.step, 3);
    EXPECT_GE(last.end, last.start);
    EXPECT_GE(record.failed, last.end);
  }

  const std::string folder_ =
      absl::StrCat(testing::TempDir(), "pipeloom_flight_", getpid());
  const std::string first_ = folder_ + "/rank0.attempt0.flight";
};

TEST_F(FlightFileTest, KeepsTheLatestEntriesAndOpensWhileInUse) {
  auto writer = Write(0, 20);
  writer->Fail(absl::InternalError("boom"));
  writer->Fail(absl::InternalError("later"));
  const FlightRecord live = Must(ReadFlightRecord(first_));
  ExpectTwentySends(live);
  EXPECT_EQ(live.entries.back().queue, 300);
  EXPECT_THAT(FlightRecordsToJson({live}), HasSubstr(R"("queue":300)"));
  EXPECT_NE(live.open_at, 0);
  EXPECT_EQ(live.closed, 0);
  EXPECT_THAT(FlightRecordsToJson({live}), HasSubstr(R"("host":"node\"7")"));
  writer.reset();
  const FlightRecord ended = Must(ReadFlightRecord(first_));
  EXPECT_EQ(ended.open_at, 0);
  EXPECT_NE(ended.closed, 0);
}

TEST_F(FlightFileTest, VersionOneStillOpens) {
  ExpectTwentySends(
      Must(ReadFlightRecord(test::SourceDir() / "tests/ir/data/v1.flight")));
}

TEST_F(FlightFileTest, OnlyVersionOneTakesCausesFromTheWording) {
  using enum absl::StatusCode;
  const struct {
    absl::StatusCode code;
    const char* text;
    int causes;
  } cases[] = {
      {kDeadlineExceeded, "a pre hook failed: late", flight::kHookFailed},
      {kFailedPrecondition, "ranks disagree on it", flight::kRanksDisagree},
      {kInvalidArgument, "shapes are static, but", flight::kWrongSize},
      {kInvalidArgument, "size mismatch: rank 0 sends", flight::kWrongSize},
      {kUnknown, "rank 0, 0F1: no", flight::kNamesRank | flight::kNamesAction},
      // What a stage throws may say anything.
      {kUnknown, "the heads disagree on a size", 0},
      {kUnknown, "size mismatch, got input (2)", 0}};
  for (const auto& c : cases) {
    SCOPED_TRACE(c.text);
    std::filesystem::remove_all(folder_);
    Write(0, 1)->Fail(flight::WithCause({c.code, c.text}, flight::kNamesRank));
    std::string bytes = Must(ReadFile(first_));
    EXPECT_EQ(flight::CausesOf(Must(ParseFlightRecord(bytes)).failure),
              flight::kNamesRank);
    bytes[8] = 1;
    EXPECT_EQ(flight::CausesOf(Must(ParseFlightRecord(bytes)).failure),
              c.causes);
  }
}

TEST_F(FlightFileTest, SurvivesTheEndOfItsProcess) {
  for (int signal : {SIGKILL, SIGTERM}) {
    const pid_t child = fork();
    if (child == 0) {
      const auto writer = Write(0, 3, signal);
      raise(signal);
      _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == signal);
    const FlightRecord record = Must(ReadFlightFolder(folder_)).records.at(0);
    EXPECT_EQ(record.entries.size(), 3);
    EXPECT_EQ(record.signal, signal == SIGTERM ? SIGTERM : 0);
    EXPECT_EQ(record.closed, 0);
  }
}

TEST_F(FlightFileTest, AttemptsAreKeptApartEvenIfARankMissedOne) {
  Write(0, 1, /*run_id=*/0);
  Write(0, 2, /*run_id=*/7);
  Write(1, 2, /*run_id=*/7);
  Write(1, 3, /*run_id=*/8);
  Write(0, 3, /*run_id=*/8);
  const FlightFolder latest = Must(ReadFlightFolder(folder_));
  EXPECT_THAT(latest.other_attempts, ElementsAre(0, 1));
  ASSERT_EQ(latest.records.size(), 2);
  for (const FlightRecord& record : latest.records) EXPECT_EQ(record.run_id, 8);
  EXPECT_THAT(ReadFlightFolder(folder_, 5), FailsWith("only 0, 1, 2"));
}

TEST_F(FlightFileTest, BadInputIsNamed) {
  EXPECT_THAT(ReadFlightFolder(folder_), FailsWith("cannot read the folder"));
  Write(0, 5);
  std::string bytes = Must(ReadFile(first_));
  EXPECT_THAT(ParseFlightRecord("0F0,0B0"), FailsWith("not a flight record"));
  EXPECT_THAT(ParseFlightRecord(bytes.substr(0, 500)), FailsWith("cut off"));
  EXPECT_TRUE(
      Must(ParseFlightRecord(bytes.substr(0, bytes.size() - 400))).cut_off);
  bytes[8] = 3;
  ASSERT_OK(WriteFile(folder_ + "/newer.flight", bytes));
  EXPECT_THAT(Must(ReadFlightFolder(folder_)).problems,
              ElementsAre(HasSubstr("newer.flight: it is a flight record of "
                                    "version 3")));
  EXPECT_THAT(flight::Writer::Create({.folder = first_, .capacity = 1}),
              FailsWith("cannot write the flight record"));
  EXPECT_THAT(flight::Writer::Create({.folder = folder_}),
              FailsWith("capacity must be from 1"));
}

TEST_F(FlightFileTest, DamageNeverBreaksTheReaderOrTheDiagnosis) {
  Write(0, 20)->Fail(absl::DeadlineExceededError("late"));
  Write(1, 20);
  const FlightFolder whole = Must(ReadFlightFolder(folder_));
  const std::string bytes = Must(ReadFile(first_));
  int diagnosed = 0;
  for (int seed = 0; seed < test::Seeds(1000); ++seed) {
    std::mt19937 random(seed);
    std::string damaged = bytes;
    for (int i = 0; i < 3; ++i) {
      const size_t in_use = random() % (128 + bytes.size() - 4096);
      damaged[in_use < 128 ? in_use : in_use - 128 + 4096] ^= 1 << random() % 8;
    }
    const absl::StatusOr<FlightRecord> record = ParseFlightRecord(damaged);
    if (!record.ok()) continue;
    FlightFolder folder = whole;
    folder.records[0] = *record;
    diagnosed += !Diagnose(folder).explanation().empty();
  }
  EXPECT_GT(diagnosed, test::Seeds(1000) / 4);
}

// Times below are seconds, from a start at 1.
constexpr double kNever = 0;
FlightTime At(double seconds) { return static_cast<FlightTime>(seconds * 1e9); }

// Writes one rank's record, inside its first step.
struct Script {
  Script& Add(FlightKind kind, Action action, double start, double end) {
    record.entries.push_back(
        {.kind = kind,
         .call = 1,
         .action = action,
         .peer = IsMessage(action.kind) ? action.other_stage : kNone,
         .start = At(start),
         .end = At(end)});
    return *this;
  }
  Script& Compute(Action action, double start, double end) {
    return Add(FlightKind::kCompute, action, start, end);
  }
  Script& Post(Action action, double time = 2) {
    return Add(FlightKind::kMessage, action, time, time);
  }
  Script& Await(Action action) {
    return Post(action).Add(FlightKind::kWait, action, 2, kNever);
  }
  Script& AwaitLoss(CollectiveKind kind) {
    for (FlightKind part : {FlightKind::kCollective, FlightKind::kWait}) {
      Add(part, {}, 2, part == FlightKind::kWait ? kNever : 2);
      record.entries.back().collective = {kind};
    }
    return *this;
  }
  // Makes the last entry one that the host only enqueued.
  Script& OnDevice(double done) {
    FlightEntry& entry = record.entries.back();
    entry.end = entry.start;
    entry.enqueued = true;
    entry.done = At(done);
    return *this;
  }
  Script& EndStep(double time) {
    return Add(FlightKind::kStepEnd, {}, time, time);
  }
  Script& Fail(const absl::Status& status, double time) {
    record.failure = status;
    record.failed = At(time);
    return Until(time);
  }
  Script& TimeOut(double time = 12) {
    return Fail(absl::DeadlineExceededError("timed out"), time);
  }
  Script& Until(double time) {
    record.heartbeat = At(time);
    return *this;
  }

  FlightRecord& record;
};

Action Send(int from, int to) { return Action::Send({from, to, 5}); }
Action Recv(int from, int to) { return Action::Recv({from, to, 5}); }

class DiagnoseTest : public testing::Test {
 protected:
  // Every rank lives until 12.
  void MakeJob(int size, int pipelines = 1, bool replicated = false) {
    folder_ = {};
    for (int rank = 0; rank < size * pipelines; ++rank) {
      FlightRecord& record = folder_.records.emplace_back();
      record.identity = {rank, rank / size, rank % size};
      record.identity.device = "cpu";
      for (int i = 0; i < size; ++i) {
        record.identity.members.push_back(rank / size * size + i);
      }
      for (int i = 0; replicated && i < pipelines; ++i) {
        record.identity.replicas.push_back(i * size + rank % size);
      }
      record.created = record.ready = At(1);
      Rank(rank).Add(FlightKind::kStepBegin, {}, 1, 1).Until(12);
    }
  }
  // Of four ranks, all but rank 2 wait, and rank 0 times out.
  void WaitForRankTwo() {
    MakeJob(4);
    Rank(0).Await(Recv(1, 0)).TimeOut();
    Rank(1).Await(Send(1, 2));
    Rank(3).Await(Recv(2, 3));
  }
  Script Rank(int rank) { return {folder_.records[rank]}; }

  void Expect(FindingKind kind, const std::vector<int>& culprits,
              const std::string& text) {
    const Diagnosis diagnosis = Diagnose(folder_);
    SCOPED_TRACE(DiagnosisToText(diagnosis));
    EXPECT_EQ(ToString(diagnosis.findings.at(0).kind), ToString(kind));
    EXPECT_EQ(diagnosis.culprits(), culprits);
    EXPECT_THAT(diagnosis.explanation(), HasSubstr(text));
  }

  FlightFolder folder_;
};

using enum FindingKind;

TEST_F(DiagnoseTest, Stuck) {
  WaitForRankTwo();
  Rank(2).Compute(Action::F(2, 5), 2, kNever);
  Expect(kStuck, {2},
         "rank 2 entered 2F5 (stage 2, microbatch 5, step 0) and never left it "
         "in 10.0 s; ranks 1 and 3 wait for it, rank 0 waits for rank 1");
}

TEST_F(DiagnoseTest, Slow) {
  WaitForRankTwo();
  Rank(2).Compute(Action::F(2, 5), 2, 15);
  Expect(kSlow, {2}, "it spent 13.0 s in 2F5");

  WaitForRankTwo();
  Rank(2).Compute(Action::F(2, 4), 2, 11.9).Compute(Action::F(2, 5), 11.9, 0);
  Expect(kSlow, {2}, "or the timeout is too short");
}

TEST_F(DiagnoseTest, DeadOrFrozenEvenInAWait) {
  WaitForRankTwo();
  Rank(2).Await(Recv(3, 2)).Until(2);
  Expect(kDead, {2}, "rank 2 fell silent waiting at 2RECV_B5");
  Rank(2).record.open_at = At(13);
  Expect(kFrozen, {2}, "the process exists");
  Rank(2).TimeOut(30).record.pause_start = At(2);
  Rank(2).record.pause_end = At(30);
  Expect(kFrozen, {2}, "was frozen for 28.0 s");
}

TEST_F(DiagnoseTest, KilledWhileTheLauncherEndsTheRest) {
  MakeJob(2, 2);
  for (int rank = 0; rank < 4; ++rank) {
    Rank(rank).Compute(Action::F(rank % 2, 5), 11.9, kNever);
    if (rank == 1) continue;
    Rank(rank).record.signal = SIGTERM;
    Rank(rank).record.signalled = At(12.1 + rank / 1e3);
  }
  Rank(3).Fail(absl::UnavailableError("lost"), 12.1025);
  Expect(kDead, {1}, "rank 1 died in 1F5");
}

TEST_F(DiagnoseTest, AHangOutranksTheSignalThatEndsIt) {
  WaitForRankTwo();
  Rank(0).Fail(absl::UnavailableError("lost"), 12.01);
  Rank(2).Compute(Action::F(2, 5), 2, kNever);
  for (int rank : {1, 2, 3}) Rank(rank).record.signalled = At(12);
  Expect(kStuck, {2}, "never left it");
}

TEST_F(DiagnoseTest, OutsideStep) {
  WaitForRankTwo();
  Rank(2).EndStep(2).record.entries.back().call = 0;
  Expect(kOutside, {2}, "rank 2 has been outside Step, after step 0, for 10.0");

  MakeJob(2);
  Rank(0).Await(Recv(1, 0)).Fail(absl::UnavailableError("lost"), 2.1);
  Rank(1).EndStep(1.9).Until(2).record.closed = At(2.05);
  Expect(kOutside, {1}, "rank 1 left the job");
}

TEST_F(DiagnoseTest, AnErrorIsBlamedOnItsSourceDespiteClockSkew) {
  WaitForRankTwo();
  Rank(0).Fail(absl::AbortedError("rank 2 failed: boom"), 2.9);
  Rank(2).Compute(Action::B(2, 5), 2, 0).Fail(absl::UnknownError("bo\x1bm"), 3);
  Expect(kError, {2}, "in 2B5 (stage 2, microbatch 5, step 0): bo\uFFFDm");
}

TEST_F(DiagnoseTest, KnowsTheExecutorsErrorsByTheirCause) {
  using enum absl::StatusCode;
  const struct {
    absl::StatusCode code;
    uint8_t cause;
    FindingKind kind;
    std::vector<int> culprits;
  } cases[] = {{kDeadlineExceeded, flight::kHookFailed, kError, {1}},
               {kFailedPrecondition, flight::kRanksDisagree, kMismatch, {}},
               {kInvalidArgument, flight::kWrongSize, kMismatch, {1}},
               {kInvalidArgument, 0, kError, {1}}};
  for (const auto& c : cases) {
    MakeJob(2);
    Rank(1)
        .Compute(Action::F(1, 5), 2, kNever)
        .Fail(flight::WithCause({c.code, "size mismatch"}, c.cause), 3);
    Expect(c.kind, c.culprits, "size mismatch");
  }
}

TEST_F(DiagnoseTest, Mismatches) {
  MakeJob(2);
  Rank(0).Post(Send(0, 1)).record.entries.back().payload = {1, 8, 1,
                                                            "Float[2]"};
  Rank(1).Post(Recv(0, 1)).record.entries.back().payload = {1, 8, 2, "Int[2]"};
  Expect(kMismatch, {0, 1}, "but rank 1 has Int[2] (8 bytes)");

  MakeJob(2);
  Rank(0).record.entries[0].training = false;
  Expect(kMismatch, {0, 1}, "rank 1 called Step while rank 0 called Evaluate");

  MakeJob(3);
  Rank(1).record.identity.plan_digest = 1;
  Expect(kMismatch, {1}, "different Plans");
}

TEST_F(DiagnoseTest, CutLinkAndDeadlock) {
  WaitForRankTwo();
  Rank(2).Await(Recv(1, 2));
  Expect(kLink, {1, 2}, "the link between ranks 1 and 2 is cut");

  WaitForRankTwo();
  Rank(2).Await(Send(2, 1));
  Expect(kDeadlock, {1, 2}, "rank 1 is waiting at 1SEND_F5");
}

TEST_F(DiagnoseTest, FollowsWaitsAcrossPipelines) {
  MakeJob(2, 2, /*replicated=*/true);
  Rank(0).AwaitLoss(CollectiveKind::kReplicaLoss).TimeOut();
  Rank(1).AwaitLoss(CollectiveKind::kReplicaLoss);
  Rank(2).Await(Recv(1, 0));
  Rank(3).Compute(Action::B(1, 5), 2, kNever);
  Expect(kStuck, {3}, "ranks 1 and 2 wait for it, rank 0 waits for rank 2");
}

TEST_F(DiagnoseTest, TheDeviceCountsAndNotTheHost) {
  MakeJob(3);
  // Rank 1 needs rank 0's data, but its comm stream is held up by a send.
  Rank(0).Post(Send(0, 1)).OnDevice(0).Add(FlightKind::kWait, Send(0, 1), 2, 2);
  Rank(0).OnDevice(kNever).EndStep(2).TimeOut();
  Rank(1).Post(Send(1, 2)).OnDevice(0).Post(Recv(0, 1)).OnDevice(0);
  Rank(1).Add(FlightKind::kWait, Recv(0, 1), 2, 2).OnDevice(0).EndStep(2);
  Rank(2).Compute(Action::F(2, 4), 2, 2).OnDevice(kNever);
  Rank(2).Post(Recv(1, 2)).OnDevice(kNever).EndStep(2);
  Expect(kStuck, {2}, "rank 2's device entered 2F4");
  EXPECT_THAT(Diagnose(folder_).ranks[1].waits_for, ElementsAre(2));
}

TEST_F(DiagnoseTest, AHostMayBeHeldUpByItsOwnTransfer) {
  MakeJob(2);
  Rank(0).Post(Recv(1, 0)).OnDevice(kNever).Compute(Action::F(0, 6), 2, kNever);
  Rank(0).TimeOut();
  Rank(1).Compute(Action::B(1, 5), 2, 2).OnDevice(kNever);
  Expect(kStuck, {1}, "rank 0 waits for it");

  Rank(0).OnDevice(kNever);
  Expect(kStuck, {1}, "rank 0 waits for it");

  // Here rank 1 cannot send until rank 0 has done more.
  Rank(1).record.entries.pop_back();
  Rank(1).Post(Recv(0, 1)).OnDevice(kNever);
  Expect(kStuck, {0}, "entered 0F6");
}

TEST_F(DiagnoseTest, SaysWhatItCannotSee) {
  WaitForRankTwo();
  Rank(2).record.entries.clear();
  Rank(2).record.dropped = 9;
  Rank(2).record.cut_off = true;
  EXPECT_THAT(Diagnose(folder_).notes, ElementsAre(HasSubstr("cut off")));
  EXPECT_THAT(Diagnose(folder_).candidates(), ElementsAre(2));
  folder_.records.erase(folder_.records.begin() + 2);
  Expect(kUnknown, {}, "the waits lead to rank 2");
  EXPECT_THAT(Diagnose(folder_).notes, ElementsAre(HasSubstr("no record")));
}

TEST_F(DiagnoseTest, ACutOffRecordIsNoSignOfAKill) {
  MakeJob(2);
  Rank(0).EndStep(2).record.closed = At(12);
  Rank(1).record.closed = At(12);
  Rank(1).record.entries.clear();
  Rank(1).record.dropped = 9;
  Rank(1).record.cut_off = true;
  Expect(kUnknown, {}, "the end of the job cannot be seen on rank 1");
}

TEST_F(DiagnoseTest, ALongActionIsFineIfItAlwaysWasLong) {
  MakeJob(2);
  Rank(0).Await(Recv(1, 0)).record.open_at = At(12);
  Rank(1).Compute(Action::F(1, 4), 2, 7).Compute(Action::F(1, 5), 7, kNever);
  Rank(1).record.open_at = At(12);
  Expect(kHealthy, {}, "the job is making progress");
  EXPECT_THAT(Diagnose(folder_).candidates(), IsEmpty());
}

TEST_F(DiagnoseTest, ARankWithNoRecordIsNotTakenForHealthy) {
  MakeJob(2);
  Rank(1).EndStep(3).record.closed = At(4);
  folder_.records.erase(folder_.records.begin());
  Expect(kUnknown, {}, "cannot be seen on rank 0");
}

TEST_F(DiagnoseTest, NamesAStragglerInAJobThatEndedWell) {
  for (const double time : {0.2, 1.0}) {
    MakeJob(3);
    for (int rank = 0; rank < 3; ++rank) {
      for (double start : {2.0, 4.0}) {
        Rank(rank)
            .Add(FlightKind::kStepBegin, {}, start, start)
            .Compute(Action::F(rank, 0), start,
                     start + (rank == 1 ? time : 0.1))
            .EndStep(start + 1.5)
            .record.closed = At(6);
      }
    }
    if (time == 1.0) Expect(kSlow, {1}, "it computes for 1.0 s a step");
    if (time != 1.0) Expect(kHealthy, {}, "ended between steps");
  }
}

TEST_F(DiagnoseTest, SixtyThreeTimeoutsFitOnALine) {
  MakeJob(64);
  for (int rank = 0; rank < 64; ++rank) {
    if (rank == 40) continue;
    Rank(rank).Await(Recv(rank < 40 ? rank + 1 : rank - 1, rank)).TimeOut();
  }
  Rank(40).Compute(Action::F(40, 5), 2, kNever);
  Expect(kStuck, {40}, "and behind them ranks 0-36 and 43-63");
}

}  // namespace
}  // namespace pipeloom
