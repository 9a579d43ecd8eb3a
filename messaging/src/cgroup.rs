//! Reads the container's memory usage and limit from its cgroup, version 2 or 1.
//!
//! With a cgroup namespace, the root of the mount is the process's own cgroup. Without one, `/proc/self/cgroup`
//! gives its path below the root. A limit on an ancestor applies too.

use std::path::{Path, PathBuf};

/// The share of the memory limit from which the container is near it.
const THRESHOLD_PERCENT: u64 = 85;
/// Version 1 reports the absence of a limit as a number above this.
const UNLIMITED_BYTES: u64 = 1 << 60;

/// The files of one cgroup version.
struct CgroupLayout {
    /// The controller's name in `/proc/self/cgroup`, and its directory below the cgroup root.
    controller: &'static str,
    usage_file: &'static str,
    limit_file: &'static str,
    /// Starts the line of `memory.stat` with the page cache that the kernel can reclaim.
    reclaimable_prefix: &'static str,
}

static LAYOUTS: [CgroupLayout; 2] = [
    CgroupLayout {
        controller: "",
        usage_file: "memory.current",
        limit_file: "memory.max",
        reclaimable_prefix: "inactive_file ",
    },
    CgroupLayout {
        controller: "memory",
        usage_file: "memory.usage_in_bytes",
        limit_file: "memory.limit_in_bytes",
        reclaimable_prefix: "total_inactive_file ",
    },
];

/// A cgroup that has a memory limit.
struct LimitedCgroup {
    layout: &'static CgroupLayout,
    directory: PathBuf,
    limit_bytes: u64,
}

/// Returns the lowest memory limit that applies to this process.
pub fn read_limit(cgroup_root: &Path) -> Option<u64> {
    find_lowest_limit(cgroup_root, &read_membership()).map(|cgroup| cgroup.limit_bytes)
}

/// Returns true if the usage without reclaimable page cache is at least [`THRESHOLD_PERCENT`] of the limit.
pub fn is_near_limit(cgroup_root: &Path) -> bool {
    find_lowest_limit(cgroup_root, &read_membership()).is_some_and(|cgroup| cgroup.is_near_limit())
}

fn read_membership() -> String {
    std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

/// `membership` has the format of `/proc/self/cgroup`.
fn find_lowest_limit(cgroup_root: &Path, membership: &str) -> Option<LimitedCgroup> {
    let mut cgroups = Vec::new();
    for layout in &LAYOUTS {
        let own_path = layout.find_own_path(membership).unwrap_or_default();
        let hierarchy = cgroup_root.join(layout.controller);
        let ancestors = Path::new(own_path).ancestors().map(|path| hierarchy.join(path));
        // `cgroup_root` may also name the directory of the cgroup itself.
        for directory in ancestors.chain([cgroup_root.to_owned()]) {
            // Without a limit, version 2 has "max" in the file.
            let limit_bytes = read_bytes(&directory.join(layout.limit_file));
            if let Some(limit_bytes) = limit_bytes.filter(|&bytes| bytes < UNLIMITED_BYTES) {
                cgroups.push(LimitedCgroup {
                    layout,
                    directory,
                    limit_bytes,
                });
            }
        }
    }
    cgroups.into_iter().min_by_key(|cgroup| cgroup.limit_bytes)
}

impl CgroupLayout {
    /// Returns the process's cgroup, relative to the root of the hierarchy.
    fn find_own_path<'a>(&self, membership: &'a str) -> Option<&'a str> {
        membership.lines().find_map(|line| {
            let (_hierarchy_id, remainder) = line.split_once(':')?;
            let (controllers, path) = remainder.split_once(':')?;
            let is_match = controllers.split(',').any(|name| name == self.controller);
            is_match.then(|| path.trim_start_matches('/'))
        })
    }
}

impl LimitedCgroup {
    fn is_near_limit(&self) -> bool {
        let threshold_bytes = self.limit_bytes / 100 * THRESHOLD_PERCENT;
        let usage_bytes = read_bytes(&self.directory.join(self.layout.usage_file));
        let Some(usage_bytes) = usage_bytes.filter(|&bytes| bytes >= threshold_bytes) else {
            return false;
        };
        let stats = std::fs::read_to_string(self.directory.join("memory.stat")).unwrap_or_default();
        let reclaimable_bytes = stats
            .lines()
            .find_map(|line| parse_bytes(line.strip_prefix(self.layout.reclaimable_prefix)?));
        usage_bytes.saturating_sub(reclaimable_bytes.unwrap_or(0)) >= threshold_bytes
    }
}

fn read_bytes(file: &Path) -> Option<u64> {
    parse_bytes(&std::fs::read_to_string(file).ok()?)
}

fn parse_bytes(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lowest_limit_of_own_cgroup_and_its_ancestors_applies() {
        let membership = "4:cpu,memory:/pod/sidecar\n0::/pod/sidecar\n";
        let unlimited = "9223372036854771712";
        // The limits of the root, the parent and the own cgroup, and the expected result.
        let cases = [
            (["max", "300", "200"], Some(200)),
            (["max", "100", unlimited], Some(100)),
            (["50", "max", "max"], Some(50)),
            ([unlimited, "max", "max"], None),
        ];
        for layout in &LAYOUTS {
            for (limits, expected) in cases {
                let root = tempfile::tempdir().unwrap();
                let files = [
                    ("", limits[0]),
                    ("pod", limits[1]),
                    ("pod/sidecar", limits[2]),
                    ("pod/app", "1"),
                ];
                for (path, limit) in files {
                    let directory = root.path().join(layout.controller).join(path);
                    std::fs::create_dir_all(&directory).unwrap();
                    std::fs::write(directory.join(layout.limit_file), limit).unwrap();
                }
                let cgroup = find_lowest_limit(root.path(), membership);
                assert_eq!(cgroup.map(|cgroup| cgroup.limit_bytes), expected, "{limits:?}");
            }
        }
    }

    #[test]
    fn usage_without_page_cache_is_near_limit_from_85_percent() {
        // Usage, limit, reclaimable bytes and the expected result.
        let cases = [
            (850, "1000", 0, true),
            (849, "1000", 0, false),
            (900, "1000", 50, true),
            (900, "1000", 51, false),
            (900, "max", 0, false),
        ];
        for layout in &LAYOUTS {
            let root = tempfile::tempdir().unwrap();
            std::fs::create_dir(root.path().join("memory")).unwrap();
            assert!(!is_near_limit(root.path()), "with no cgroup files");
            let directory = root.path().join(layout.controller);
            let write_file = |name, text: String| std::fs::write(directory.join(name), text).unwrap();
            for (usage, limit, reclaimable, expected) in cases {
                write_file(layout.usage_file, format!("{usage}\n"));
                write_file(layout.limit_file, format!("{limit}\n"));
                write_file(
                    "memory.stat",
                    format!("anon 1\n{}{reclaimable}\n", layout.reclaimable_prefix),
                );
                assert_eq!(
                    is_near_limit(root.path()),
                    expected,
                    "{usage} of {limit}, {reclaimable} reclaimable"
                );
            }
        }
    }
}
