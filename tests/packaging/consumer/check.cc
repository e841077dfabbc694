// Uses pipeloom without libtorch.
#include <iostream>

#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/generate.h"

int main() {
  const auto schedule = pipeloom::LoadSchedule("zb-v:p=2,m=4");
  std::cout << (schedule.ok() ? pipeloom::Verify(*schedule) : schedule.status())
            << "\n";
}
