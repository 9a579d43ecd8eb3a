//! Reads the config or the manifests, and applies them to the client whenever their contents change.
//!
//! An invalid config is logged once, and the active config stays in use.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use queueside_config::SidecarConfig;
use queueside_crds::manifests::Manifests;
use queueside_crds::manifests::files::{ManifestFile, ReadError, Traversal, read_path};
use queueside_messaging::{Client, metrics};

use crate::cli::Cli;

/// The kubelet updates a Secret by replacing a symbolic link, so polling is more reliable than inotify.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The contents of each file, or the error that prevented reading them.
type ReadResult = Result<Vec<ManifestFile>, ReadError>;

enum ConfigFormat {
    /// One `config.json`.
    Json,
    /// Resources and Secrets, of which one Endpoint is resolved.
    Manifests {
        endpoint_name: Option<String>,
        traversal: Traversal,
    },
}

/// Keeps a client's config equal to the files named by `--config` or `--manifests`.
pub struct ConfigWatcher {
    client: Client,
    /// Never empty.
    paths: Vec<PathBuf>,
    format: ConfigFormat,
    last_read_result: Option<ReadResult>,
    active_config: Option<SidecarConfig>,
}

impl ConfigWatcher {
    pub fn new(cli: &Cli, client: Client) -> anyhow::Result<Self> {
        let paths: Vec<PathBuf> = cli.config.iter().chain(&cli.manifests).cloned().collect();
        ensure!(
            !paths.is_empty(),
            "either --config FILE or --manifests PATH… is required"
        );
        let format = match cli.config {
            Some(_) => ConfigFormat::Json,
            None => ConfigFormat::Manifests {
                endpoint_name: cli.endpoint.clone(),
                traversal: Traversal::from_flag(cli.recursive),
            },
        };
        Ok(Self {
            client,
            paths,
            format,
            last_read_result: None,
            active_config: None,
        })
    }

    /// Polls the files forever.
    pub async fn watch_files(mut self) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if let Err(error) = self.load_if_changed().await {
                tracing::error!(error = format!("{error:#}"), "config refused");
            }
        }
    }

    /// Reads the files, and applies them unless the result is the same as that of the previous read.
    pub async fn load_if_changed(&mut self) -> anyhow::Result<()> {
        let read_result = self.read_files();
        if self.last_read_result.as_ref() == Some(&read_result) {
            return Ok(());
        }
        self.last_read_result = Some(read_result.clone());
        let result = self.apply_contents(read_result).await;
        metrics::count_config_load(result.is_ok());
        result
    }

    fn read_files(&self) -> ReadResult {
        let ConfigFormat::Manifests { traversal, .. } = self.format else {
            return Ok(vec![ManifestFile::read(&self.paths[0])?]);
        };
        let mut files = Vec::new();
        for path in &self.paths {
            files.extend(read_path(path, traversal)?);
        }
        Ok(files)
    }

    async fn apply_contents(&mut self, read_result: ReadResult) -> anyhow::Result<()> {
        let config = self.parse_config(&read_result?)?;
        if self.active_config.as_ref() != Some(&config) {
            self.client
                .apply_config(&config)
                .await
                .with_context(|| self.paths[0].display().to_string())?;
        }
        tracing::info!(endpoint = config.endpoint, "config loaded");
        self.active_config = Some(config);
        Ok(())
    }

    fn parse_config(&self, files: &[ManifestFile]) -> anyhow::Result<SidecarConfig> {
        match &self.format {
            ConfigFormat::Json => serde_json::from_str(&files[0].text).with_context(|| files[0].name.clone()),
            ConfigFormat::Manifests { endpoint_name, .. } => {
                let mut manifests = Manifests::default();
                for file in files {
                    manifests.add(&file.name, &file.text)?;
                }
                Ok(manifests.build_sidecar_config(endpoint_name.as_deref())?)
            }
        }
    }
}
