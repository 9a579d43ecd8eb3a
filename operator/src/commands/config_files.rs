//! The `config.json` files that `apply --out DIR` keeps, one for each Endpoint.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use queueside_config::{CONFIG_KEY, SidecarConfig};
use queueside_crds::key::ObjectKey;

/// Returns the config that an earlier run wrote for `endpoint`, if there is a valid one.
pub fn read_config(output_directory: &Path, endpoint: &ObjectKey) -> Option<SidecarConfig> {
    let contents = fs::read(build_path(output_directory, endpoint)).ok()?;
    serde_json::from_slice(&contents).ok()
}

/// Replaces the config of `endpoint` atomically, so that a running sidecar never reads a partial file.
pub fn write_config(
    output_directory: &Path,
    endpoint: &ObjectKey,
    config: &SidecarConfig,
) -> anyhow::Result<()> {
    let path = build_path(output_directory, endpoint);
    replace_file(&path, &serde_json::to_vec_pretty(config)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn build_path(output_directory: &Path, endpoint: &ObjectKey) -> PathBuf {
    output_directory
        .join(&*endpoint.namespace)
        .join(&*endpoint.name)
        .join(CONFIG_KEY)
}

fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    let temporary_path = path.with_extension(format!("{}.tmp", std::process::id()));
    let mut file = fs::OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&temporary_path)?;
    file.write_all(contents)?;
    fs::rename(temporary_path, path)
}
