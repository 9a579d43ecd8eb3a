//! Collects subcommands, flags, aliases, environment variables and flag values from the programs' `-h` output.

use e2e::fixtures::{get_binary_path, run_command};
use tokio::process::Command;

use super::Names;
use crate::prelude::*;

pub async fn collect_flags() -> Result<Names> {
    let mut names = Names::new();
    let mut pending_commands = vec![
        vec!["queueside-operator".to_owned()],
        vec!["queueside-sidecar".to_owned()],
    ];
    while let Some(words) = pending_commands.pop() {
        let mut command = Command::new(get_binary_path(&words[0]).await?);
        let help = run_command(command.env_clear().args(&words[1..]).arg("-h"), "").await?;
        let command_line = words.join(" ");
        for option in split_options(&help) {
            names.extend(
                parse_option(&option)
                    .into_iter()
                    .map(|name| format!("{command_line} {name}")),
            );
        }
        for subcommand in parse_subcommands(&help) {
            pending_commands.push([words.clone(), vec![subcommand]].concat());
        }
        names.insert(command_line);
    }
    Ok(names)
}

fn parse_subcommands(help: &str) -> Vec<String> {
    let section = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    section
        .map_while(|line| line.split_whitespace().next())
        .filter(|name| *name != "help")
        .map(str::to_owned)
        .collect()
}

/// Returns the text of each option. clap indents an option by 2 or 6 spaces, and its description by more.
fn split_options(help: &str) -> Vec<String> {
    let mut options: Vec<String> = Vec::new();
    for line in help.lines() {
        if line.starts_with("  -") || line.starts_with("      --") {
            options.push(line.trim().to_owned());
        } else if let Some(option) = options.last_mut() {
            option.push(' ');
            option.push_str(line.trim());
        }
    }
    options
}

/// Parses text such as `-f, --filename <FILE>  Description [env: NAME=] [alias: --file]`.
fn parse_option(option: &str) -> Vec<String> {
    let flags: Vec<&str> = option
        .split_whitespace()
        .take_while(|word| word.starts_with('-'))
        .map(|word| word.trim_end_matches(','))
        .collect();
    let long_flag = flags.last().copied().unwrap_or_default();
    let mut names = vec![long_flag.to_owned()];
    names.extend(
        flags
            .iter()
            .filter(|flag| **flag != long_flag)
            .map(|flag| format!("{long_flag} alias {flag}")),
    );
    for annotation in option.split('[').filter_map(|text| Some(text.split_once(']')?.0)) {
        let (label, values) = match annotation.split_once(": ") {
            Some(("env", variable)) => ("env", variable.trim_end_matches('=')),
            Some(("alias" | "aliases", aliases)) => ("alias", aliases),
            Some(("possible values", values)) => ("value", values),
            _ => continue,
        };
        names.extend(
            values
                .split(", ")
                .map(|value| format!("{long_flag} {label} {value}")),
        );
    }
    names
}
