//! The operating system, the processor, and how much of the machine this process may use.

use std::fs::read_to_string;
use std::num::NonZero;
use std::path::Path;
use std::sync::LazyLock;

use mlb_store::FileId;

use super::field;

pub(crate) const ARCH: &str = std::env::consts::ARCH;

/// The distribution and its version, as in `debian 12`.
pub(crate) static OS_RELEASE: LazyLock<String> = LazyLock::new(|| {
    let text = read_to_string("/etc/os-release")
        .or_else(|_| read_to_string("/usr/lib/os-release"))
        .unwrap_or_default();
    let field = |name| Some(field(&text, name, '=')?.trim_matches(['"', '\'']));
    let version = field("VERSION_ID").or(field("BUILD_ID")).or(field("VERSION_CODENAME"));
    format!("{} {}", field("ID").unwrap_or("linux"), version.unwrap_or("unknown"))
});

/// The processor's name and a digest of its model and features: virtual machines give one name to
/// processors with different instructions.
pub(crate) fn cpu() -> String {
    let text = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let details =
        ["cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "cpu", "isa"];
    let details = details.map(|name| field(&text, name, ':').unwrap_or_default()).join("\n");
    format!(
        "{} {:.12}",
        field(&text, "model name", ':').unwrap_or(ARCH),
        FileId::of(details.as_bytes())
    )
}

pub(crate) fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, NonZero::get) as u32
}

/// The machine's memory in bytes, or a container's limit where that is lower.
pub(crate) fn memory() -> u64 {
    let machine = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "these types differ between architectures")]
    let installed = u64::from(machine.totalram).saturating_mul(machine.mem_unit.into());
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit_files =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some(("/sys/fs/cgroup", group, "memory.max")),
            [_, "memory", group] => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = limit_files.flat_map(|(root, group, file)| {
        let read =
            move |group: &Path| read_to_string(format!("{root}{}/{file}", group.display())).ok();
        Path::new(group).ancestors().filter_map(move |group| read(group)?.trim().parse().ok())
    });
    limits.fold(installed, u64::min)
}
