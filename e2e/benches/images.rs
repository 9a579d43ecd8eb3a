//! Measures the size of the two images, as `docker save` would write them.

use anyhow::{Result, ensure};
use e2e::node::{is_root, measure_image_sizes};

const MAX_SIDECAR_MB: f64 = 20.0;

#[tokio::main]
async fn main() -> Result<()> {
    if !is_root() {
        eprintln!("THE IMAGES WERE NOT MEASURED: building them needs root.");
        return Ok(());
    }
    for (name, bytes) in measure_image_sizes().await? {
        let megabytes = bytes as f64 / 1e6;
        println!("queueside-{name}: {megabytes:.1} MB, uncompressed");
        ensure!(
            name != "sidecar" || megabytes < MAX_SIDECAR_MB,
            "the sidecar image must be smaller than {MAX_SIDECAR_MB} MB"
        );
    }
    Ok(())
}
