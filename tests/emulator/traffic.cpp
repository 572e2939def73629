// Counts bank conflicts and sectors. A request is the n-th access of each of a warp's lanes from one call site.
#include <algorithm>
#include <map>

#include "parts.h"

namespace divid::emulator {
namespace {

constexpr int kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

struct Site {
  int bytes;
  std::vector<uintptr_t> addresses[kLanes];
};

std::map<std::pair<const void*, Access>, Site> sites;

// The distinct units of memory that request `n` touches from the given lanes.
std::vector<uintptr_t> touched(const Site& site, size_t n, int first_lane, int lanes, int unit) {
  std::vector<uintptr_t> units;
  for (int lane = first_lane; lane < first_lane + lanes; ++lane) {
    if (n >= site.addresses[lane].size()) continue;
    const uintptr_t start = site.addresses[lane][n];
    for (uintptr_t u = start / unit; u <= (start + site.bytes - 1) / unit; ++u) units.push_back(u);
  }
  std::sort(units.begin(), units.end());
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

// Shared memory serves 128 bytes' worth of lanes at a time. Different words in one bank take another turn each.
int bank_conflicts(const Site& site, size_t n) {
  const int lanes = std::min(kLanes, kBanks * kBankBytes / site.bytes);
  int conflicts = 0;
  for (int first = 0; first < kLanes; first += lanes) {
    int words[kBanks] = {}, turns = 1;
    for (const uintptr_t word : touched(site, n, first, lanes, kBankBytes)) {
      turns = std::max(turns, ++words[word % kBanks]);
    }
    conflicts += turns - 1;
  }
  return conflicts;
}

}  // namespace

void note_access(const void* address_of_site, Access kind, const void* address, int bytes) {
  if (kind == Access::kSharedAtomic) return;
  Site& site = sites[{address_of_site, kind}];
  site.bytes = bytes;
  site.addresses[position.thread % kLanes].push_back(reinterpret_cast<uintptr_t>(address));
}

void count_accesses(LaunchRecord& record) {
  for (const auto& [key, site] : sites) {
    const Access kind = key.second;
    size_t requests = 0;
    for (const auto& addresses : site.addresses) requests = std::max(requests, addresses.size());
    for (size_t n = 0; n < requests; ++n) {
      if (kind == Access::kShared) {
        ++record.shared_requests;
        record.bank_conflicts += bank_conflicts(site, n);
      } else {
        GlobalTraffic& traffic = kind == Access::kCopySource   ? record.copies
                                 : kind == Access::kGlobalLoad ? record.loads
                                                               : record.stores;
        const int unit = site.bytes & -site.bytes;
        traffic.bytes += unit * touched(site, n, 0, kLanes, unit).size();
        traffic.sectors += touched(site, n, 0, kLanes, kSectorBytes).size();
      }
    }
  }
  sites.clear();
}

}  // namespace divid::emulator
