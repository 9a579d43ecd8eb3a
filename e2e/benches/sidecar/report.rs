//! Formats the results as Markdown.

use std::fmt::{Result, Write};

use e2e::fixtures::BrokerKind;

use crate::case::{Case, Via, get_value_name};
use crate::goals::{Bound, evaluate_goals};
use crate::results::{BROKER_CPU, CPU, Figure, IDLE, P50, P99, PEAK, RATE, Results, format_number};

/// Writes the table of goals. Goals whose case was not run are omitted.
pub fn write_goals(out: &mut String, results: &Results) -> Result {
    writeln!(
        out,
        "| figure | goal | needed | measured | |\n|---|---|--:|--:|---|"
    )?;
    for goal in evaluate_goals(results) {
        let Some(measured) = goal.measured else { continue };
        let with_unit = |value| format!("{} {}", format_number(value), goal.unit).replace(" /", "/");
        let needed = match goal.bound {
            Some(Bound::AtLeast(bound)) => format!("≥ {}", with_unit(bound)),
            Some(Bound::AtMost(bound)) => format!("≤ {}", with_unit(bound)),
            None => String::new(),
        };
        let status = match goal.met() {
            Some(true) => "met",
            Some(false) => "**missed**",
            None => "nothing to compare with",
        };
        writeln!(
            out,
            "| {} | {} | {needed} | {} | {status} |",
            goal.title,
            goal.target,
            with_unit(measured)
        )?;
    }
    Ok(())
}

pub fn write_cases(out: &mut String, results: &Results, broker: BrokerKind) -> Result {
    writeln!(
        out,
        "| operation | load | via | messages/s | slowest and fastest run | of direct | p50 ms | p99 ms | CPU µs | \
         broker CPU µs | idle MiB | peak MiB |\n|---|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    )?;
    for case in results.cases().filter(|case| case.broker == broker) {
        let cell = |figure: Figure| {
            results
                .median(case, figure)
                .map(format_number)
                .unwrap_or_default()
        };
        let rates = results.get_sorted_values(case, RATE);
        let spread = match rates[..] {
            [slowest, .., fastest] => format!("{} – {}", format_number(slowest), format_number(fastest)),
            _ => "one run".to_owned(),
        };
        let share = get_share_of_direct(results, case)
            .map(|share| format!("{share:.2}"))
            .unwrap_or_default();
        let description = [
            get_value_name(case.operation),
            case.describe_load(),
            get_value_name(case.via),
            cell(RATE),
            spread,
            share,
        ];
        let costs = [P50, P99, CPU, BROKER_CPU, IDLE, PEAK].map(cell);
        writeln!(out, "| {} | {} |", description.join(" | "), costs.join(" | "))?;
    }
    Ok(())
}

fn get_share_of_direct(results: &Results, case: Case) -> Option<f64> {
    let direct = results
        .median(case.direct(), RATE)
        .filter(|_| case.via != Via::Direct)?;
    Some(results.median(case, RATE)? / direct)
}

/// Replaces the text between `<!-- name -->` and `<!-- /name -->`.
pub fn replace_section(page: &str, name: &str, text: &str) -> Option<String> {
    let open = format!("<!-- {name} -->");
    let close = format!("<!-- /{name} -->");
    let (before, rest) = page.split_once(&open)?;
    let (_, after) = rest.split_once(&close)?;
    Some(format!("{before}{open}\n{text}{close}{after}"))
}
