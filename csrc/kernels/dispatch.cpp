// Chooses among the kernel tables that were compiled in. Built for the baseline CPU.
#include <array>

#include "kernels/kernels.h"
#include "platform/cpu.h"

namespace moe::kernels {

#define MOE_DECLARE_TABLE(isa)              \
  namespace isa {                           \
  extern const KvFormat kQ8Cache;           \
  extern const Kernels kTable;              \
  std::span<const Format> float_formats();  \
  std::span<const Format> plain_formats();  \
  std::span<const Format> table_formats();  \
  std::span<const Format> k_formats();      \
  std::span<const Format> i_formats();      \
  std::span<const Format> scaled_formats(); \
  }
MOE_DECLARE_TABLE(scalar)
MOE_DECLARE_TABLE(avx2)
MOE_DECLARE_TABLE(avxvnni)
MOE_DECLARE_TABLE(avx512)
MOE_DECLARE_TABLE(avx512vbmi)
MOE_DECLARE_TABLE(neon)
MOE_DECLARE_TABLE(sve2)

namespace {

// An extension of a set compiles only the formats that gain by it, and shares all else.
[[maybe_unused]] Kernels extended(Kernels base, const char* isa,
                                  std::span<const FormatFamily> families,
                                  const KvFormat& q8_cache) {
  base.q8_cache = &q8_cache;
  base.isa = isa;
  base.format_families = families;
  return base;
}

struct Tables {
  std::array<const Kernels*, 5> items{};
  size_t count = 0;

  void add(const Kernels& table, bool supported) {
    if (supported) items[count++] = &table;
  }
};

Tables detect() {
  [[maybe_unused]] const platform::CpuFeatures cpu = platform::cpu_features();
  Tables tables;
#ifdef MOE_HAS_avx512vbmi
  static constexpr FormatFamily kWithVbmi[] = {avx512::float_formats, avx512::plain_formats,
                                               avx512::table_formats, avx512::k_formats,
                                               avx512vbmi::i_formats, avx512::scaled_formats};
  static const Kernels vbmi = extended(avx512::kTable, "avx512vbmi", kWithVbmi, avx512::kQ8Cache);
  tables.add(vbmi, MOE_EMULATES_avx512vbmi ? cpu.avx2 : cpu.avx512_vbmi);
#endif
#ifdef MOE_HAS_avx512
  tables.add(avx512::kTable, MOE_EMULATES_avx512 ? cpu.avx2 : cpu.avx512_vnni);
#endif
#ifdef MOE_HAS_avxvnni
  static constexpr FormatFamily kWithVnni[] = {avx2::float_formats,    avxvnni::plain_formats,
                                               avxvnni::table_formats, avxvnni::k_formats,
                                               avxvnni::i_formats,     avxvnni::scaled_formats};
  static const Kernels vnni = extended(avx2::kTable, "avxvnni", kWithVnni, avxvnni::kQ8Cache);
  tables.add(vnni, MOE_EMULATES_avxvnni ? cpu.avx2 : cpu.avx_vnni);
#endif
#ifdef MOE_HAS_avx2
  tables.add(avx2::kTable, cpu.avx2);
#endif
#ifdef MOE_HAS_sve2
  tables.add(sve2::kTable, cpu.sve2_128);
#endif
#ifdef MOE_HAS_neon
  tables.add(neon::kTable, cpu.neon_dot);
#endif
  tables.add(scalar::kTable, true);
  return tables;
}

}  // namespace

std::span<const Kernels* const> available() {
  static const Tables tables = detect();
  return {tables.items.data(), tables.count};
}

const Kernels* find_kernels(std::string_view isa) {
  for (const Kernels* table : available()) {
    if (table->isa == isa) return table;
  }
  return nullptr;
}

const Format* find_format(const Kernels& kernels, std::string_view name, bool scaled) {
  for (const auto family : kernels.format_families) {
    for (const Format& format : family()) {
      if (format.name == name && (format.scale_columns != 0) == scaled) return &format;
    }
  }
  return nullptr;
}

const KvFormat* find_kv_format(const Kernels& kernels, std::string_view name) {
  for (const KvFormat& format : kernels.float_caches()) {
    if (format.name == name) return &format;
  }
  return kernels.q8_cache->name == name ? kernels.q8_cache : nullptr;
}

}  // namespace moe::kernels
