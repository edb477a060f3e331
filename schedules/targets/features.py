"""The CPU features that targets may require, and how each is detected. Names are LLVM's."""

from dataclasses import dataclass

EAX, EBX, ECX, EDX = range(4)
YMM, ZMM = 0x06, 0xE6  # bits of XCR0: the operating system saves these registers
HWCAP, HWCAP2 = 16, 26  # entries of Linux's auxiliary vector


@dataclass(frozen=True)
class X86Feature:
    """A bit in the answer of the cpuid instruction."""

    name: str
    linux_name: str  # in /proc/cpuinfo
    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_state: int = 0


@dataclass(frozen=True)
class ArmFeature:
    """A bit of Linux's auxiliary vector, or a sysctl of macOS."""

    name: str
    linux_name: str
    entry: int
    bit: int
    sysctl: str


X86_FEATURES = (
    X86Feature("fma", "fma", 1, 0, ECX, 12, YMM),
    X86Feature("movbe", "movbe", 1, 0, ECX, 22),
    X86Feature("f16c", "f16c", 1, 0, ECX, 29, YMM),
    X86Feature("bmi", "bmi1", 7, 0, EBX, 3),
    X86Feature("avx2", "avx2", 7, 0, EBX, 5, YMM),
    X86Feature("bmi2", "bmi2", 7, 0, EBX, 8),
    X86Feature("avx512f", "avx512f", 7, 0, EBX, 16, ZMM),
    X86Feature("avx512dq", "avx512dq", 7, 0, EBX, 17, ZMM),
    X86Feature("avx512cd", "avx512cd", 7, 0, EBX, 28, ZMM),
    X86Feature("avx512bw", "avx512bw", 7, 0, EBX, 30, ZMM),
    X86Feature("avx512vl", "avx512vl", 7, 0, EBX, 31, ZMM),
    X86Feature("avx512vbmi", "avx512vbmi", 7, 0, ECX, 1, ZMM),
    X86Feature("avx512vnni", "avx512_vnni", 7, 0, ECX, 11, ZMM),
    X86Feature("avxvnni", "avx_vnni", 7, 1, EAX, 4, YMM),
    X86Feature("avx512bf16", "avx512_bf16", 7, 1, EAX, 5, ZMM),
    X86Feature("lzcnt", "abm", 0x80000001, 0, ECX, 5),
)
ARM_FEATURES = (
    ArmFeature("dotprod", "asimddp", HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    ArmFeature("i8mm", "i8mm", HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    ArmFeature("bf16", "bf16", HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
)
FEATURES: tuple[X86Feature | ArmFeature, ...] = (*X86_FEATURES, *ARM_FEATURES)
