//! Builds the container images that are loaded into the node.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::debian::install_node_packages;
use super::get_script_path;
use crate::fixtures::tools::{create_cargo_command, get_repository_root, run_with_progress};
use crate::fixtures::{create_temp_directory, run_command};

/// An image with Busybox, curl and socat. It runs as user 1000 and sleeps until SIGTERM.
pub const SHELL_IMAGE: &str = "localhost/shell:1";

const PRODUCTS: [&str; 2] = ["operator", "sidecar"];

/// Returns a directory with stripped, statically linked copies of both binaries. Binaries in `QUEUESIDE_BIN_DIR` are
/// used without rebuilding.
pub(super) async fn prepare_static_binaries() -> Result<TempDir> {
    let directory = create_temp_directory("programs")?;
    let programs = match std::env::var_os("QUEUESIDE_BIN_DIR") {
        Some(built) => PRODUCTS
            .map(|name| Path::new(&built).join(format!("queueside-{name}")))
            .into(),
        None => build_static_binaries().await?,
    };
    // The binaries are copied because the next dynamically linked build overwrites them.
    for program in programs {
        let copy = directory.path().join(
            program
                .file_name()
                .context("the binary's path has no file name")?,
        );
        run_command(Command::new("strip").arg("-o").arg(copy).arg(program), "").await?;
    }
    Ok(directory)
}

async fn build_static_binaries() -> Result<Vec<PathBuf>> {
    let build = || {
        let mut cargo = create_cargo_command();
        cargo
            .env(
                "RUSTC_WORKSPACE_WRAPPER",
                get_repository_root().join(".cargo/static-rustc.sh"),
            )
            .args(["build", "--workspace"]);
        cargo.args(PRODUCTS.map(|name| format!("--bin=queueside-{name}")));
        cargo.args((!cfg!(debug_assertions)).then_some("--release"));
        cargo
    };
    run_with_progress(&mut build()).await?;
    let messages = run_command(build().arg("--message-format=json"), "").await?;
    let messages = messages
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<Value>, _>>()?;
    Ok(messages
        .iter()
        .filter_map(|message| message["executable"].as_str())
        .map(PathBuf::from)
        .collect())
}

/// Builds the two images with the caller's profile, and returns the uncompressed size of each in bytes.
pub async fn measure_image_sizes() -> Result<Vec<(&'static str, u64)>> {
    install_node_packages().await?;
    let programs = prepare_static_binaries().await?;
    let directory = create_temp_directory("images")?;
    let mut sizes = Vec::new();
    for name in PRODUCTS {
        sizes.push((
            name,
            build_image(name, directory.path(), Some(programs.path()))
                .await?
                .metadata()?
                .len(),
        ));
    }
    Ok(sizes)
}

pub(super) async fn build_all_images(directory: &Path, programs: &Path) -> Result<Vec<PathBuf>> {
    let mut archives = vec![build_image("shell", directory, None).await?];
    for name in PRODUCTS {
        archives.push(build_image(name, directory, Some(programs)).await?);
    }
    Ok(archives)
}

/// Builds the image `name` and returns the path of its archive. With `programs`, `name` is a stage of the Dockerfile.
pub(super) async fn build_image(name: &str, directory: &Path, programs: Option<&Path>) -> Result<PathBuf> {
    let mut image = Command::new(get_script_path("image.sh"));
    match programs {
        Some(programs) => image.arg("product").arg(directory).arg(name).arg(programs),
        None => image.arg(name).arg(directory),
    };
    run_command(&mut image, "")
        .await
        .with_context(|| format!("building the {name} image"))?;
    Ok(directory.join(format!("{name}.tar")))
}
