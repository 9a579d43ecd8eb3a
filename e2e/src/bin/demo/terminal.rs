//! Prints a shell command, runs it, and prints its output.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use e2e::fixtures::tools::get_repository_root;
use e2e::fixtures::{Process, run_command};
use tokio::process::Command;

pub struct Terminal {
    /// Directories that are prepended to `PATH`.
    pub tools: Vec<PathBuf>,
    pub kubeconfig: PathBuf,
}

pub fn print_heading(text: &str) {
    let (bold, plain) = if std::io::stdout().is_terminal() {
        ("\x1b[1m", "\x1b[0m")
    } else {
        ("", "")
    };
    println!("\n{bold}# {text}{plain}");
}

impl Terminal {
    pub async fn run(&self, line: &str) -> Result<String> {
        self.run_with_input(line, "").await
    }

    /// Runs `line`, and fails unless its output contains `expected`.
    pub async fn run_and_expect(&self, line: &str, expected: &str) -> Result<String> {
        let stdout = self.run(line).await?;
        ensure!(
            stdout.contains(expected),
            "expected the output to contain {expected}"
        );
        Ok(stdout)
    }

    pub async fn run_with_input(&self, line: &str, input: &str) -> Result<String> {
        println!("$ {line}");
        let stdout = self.run_silently(line, input).await?;
        for output_line in stdout.lines().filter(|output_line| !output_line.is_empty()) {
            println!("  {output_line}");
        }
        Ok(stdout)
    }

    pub async fn run_silently(&self, line: &str, input: &str) -> Result<String> {
        run_command(&mut self.create_shell_command(line)?, input).await
    }

    pub fn start(&self, name: &str, line: &str) -> Result<Process> {
        println!("$ {line} &");
        Process::spawn(name, &mut self.create_shell_command(line)?)
    }

    /// Returns the `export` command that gives the user's shell this terminal's environment.
    pub fn format_exports(&self) -> String {
        let tools: Vec<_> = self
            .tools
            .iter()
            .map(|directory| directory.display().to_string())
            .collect();
        format!(
            "export KUBECONFIG='{}' PATH='{}':\"$PATH\"",
            self.kubeconfig.display(),
            tools.join(":")
        )
    }

    fn create_shell_command(&self, line: &str) -> Result<Command> {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path: OsString = std::env::join_paths(
            self.tools
                .iter()
                .cloned()
                .chain(std::env::split_paths(&inherited)),
        )?;
        let mut shell = Command::new("bash");
        shell
            .args(["-o", "pipefail", "-c", line])
            .current_dir(get_repository_root())
            .env("PATH", path);
        shell
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.kubeconfig.with_file_name("kubectl-cache"));
        shell
            .env("no_proxy", "localhost,127.0.0.1")
            .env("NO_PROXY", "localhost,127.0.0.1");
        Ok(shell)
    }
}
