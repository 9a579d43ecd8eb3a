//! The operator's subcommands. `run` uses Kubernetes; `plan`, `apply` and `import` read resources from files.

pub mod apply;
mod config_files;
pub mod import;
pub mod run;

use std::io;
use std::path::{Path, PathBuf};

use queueside_crds::manifests::Manifests;
use queueside_crds::manifests::files::{ManifestFile, Traversal, read_path};

/// The manifest files of a subcommand.
#[derive(clap::Args)]
pub struct ManifestArgs {
    /// Manifests with the resources and their Secrets, in YAML or JSON: files or directories; - is standard input
    #[arg(short = 'f', long = "filename", env = "QUEUESIDE_FILENAME", value_name = "PATH", num_args = 1.., required = true)]
    paths: Vec<PathBuf>,
    /// Also read the subdirectories of a directory in --filename
    #[arg(short = 'R', long, env = "QUEUESIDE_RECURSIVE")]
    recursive: bool,
}

impl ManifestArgs {
    /// Reads and parses the files, in order.
    fn read(&self) -> anyhow::Result<Manifests> {
        let mut manifests = Manifests::default();
        for path in &self.paths {
            let files = if path == Path::new("-") {
                vec![ManifestFile::from_reader(path, io::stdin())?]
            } else {
                read_path(path, Traversal::from_flag(self.recursive))?
            };
            for file in files {
                manifests.add(&file.name, &file.text)?;
            }
        }
        Ok(manifests)
    }
}
