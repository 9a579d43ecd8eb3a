//! Installs the Debian packages for programs that conda-forge does not provide.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::fixtures::tools::{install_once, run_with_progress};

/// Each package, with a file that exists if the package or an equivalent one is installed.
const NODE_PACKAGES: [(&str, &str); 14] = [
    ("buildah", "/usr/bin/buildah"),
    ("busybox-static", "/usr/share/doc/busybox-static"),
    ("ca-certificates", "/etc/ssl/certs/ca-certificates.crt"),
    ("conntrack", "/usr/sbin/conntrack"),
    ("containerd", "/usr/bin/containerd"),
    ("containernetworking-plugins", "/usr/lib/cni/bridge"),
    ("curl", "/usr/bin/curl"),
    ("dnsmasq-base", "/usr/sbin/dnsmasq"),
    ("iproute2", "/sbin/ip"),
    ("iptables", "/usr/sbin/iptables"),
    ("openssl", "/usr/bin/openssl"),
    ("procps", "/usr/bin/pgrep"),
    ("runc", "/usr/bin/runc"),
    ("socat", "/usr/bin/socat"),
];

pub(super) async fn install_node_packages() -> Result<()> {
    let is_installed =
        |file: &str| Path::new(file).exists() || Path::new(&file.replace("/bin/", "/sbin/")).exists();
    let missing: Vec<_> = NODE_PACKAGES
        .iter()
        .filter(|(_, file)| !is_installed(file))
        .map(|(name, _)| *name)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing with apt, for the node: {}", missing.join(" "));
    let install = ["install", "--yes", "--no-install-recommends", "--no-remove"];
    let installed = async {
        run_with_progress(create_apt_command()?.arg("update")).await?;
        run_with_progress(create_apt_command()?.args(install).args(&missing)).await
    };
    installed
        .await
        .with_context(|| format!("the node needs these Debian packages: {}", missing.join(" ")))
}

/// Extracts the package `name` and returns its root directory. It is not installed, so it starts no service.
pub async fn unpack_package(name: &str) -> Result<PathBuf> {
    install_once(&format!("debian-{name}"), name, async |root| {
        fs::create_dir_all(&root)?;
        run_with_progress(create_apt_command()?.arg("update")).await?;
        run_with_progress(
            create_apt_command()?
                .args(["-oAPT::Sandbox::User=root", "download", name])
                .current_dir(&root),
        )
        .await?;
        let unpack = "dpkg-deb --extract ./*.deb . && rm ./*.deb";
        run_with_progress(Command::new("sh").args(["-c", unpack]).current_dir(&root)).await
    })
    .await
}

fn create_apt_command() -> Result<Command> {
    ensure!(
        Path::new("/usr/bin/apt-get").exists(),
        "this machine has no apt-get"
    );
    let mut apt = Command::new("apt-get");
    apt.args(["--quiet", "-oDPkg::Lock::Timeout=300"])
        .env("DEBIAN_FRONTEND", "noninteractive");
    Ok(apt)
}
