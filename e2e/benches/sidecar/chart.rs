//! Draws the comparison with Dapr and Camel as an SVG, with a row for each operation and a column for each figure.

use std::fmt::{Result, Write};

use e2e::fixtures::BrokerKind;

use crate::case::{Case, Operation, Via};
use crate::results::{CPU, Figure, PEAK, RATE, Results, format_number};

const LABEL_WIDTH: usize = 150;
const COLUMN_WIDTH: usize = 250;
const BAR_WIDTH: f64 = 180.0;
const LINE_HEIGHT: usize = 19;
const COLUMNS: [(&str, Figure); 3] = [
    ("messages a second", RATE),
    ("CPU per message, µs", CPU),
    ("peak resident memory, MiB", PEAK),
];
const ROWS: [(&str, BrokerKind, Operation); 4] = [
    (
        "Confirmed sends to RabbitMQ",
        BrokerKind::RabbitMq,
        Operation::Send,
    ),
    (
        "Pushed messages from RabbitMQ",
        BrokerKind::RabbitMq,
        Operation::Push,
    ),
    ("Confirmed sends to Artemis", BrokerKind::Artemis, Operation::Send),
    (
        "Request-reply on Artemis",
        BrokerKind::Artemis,
        Operation::Request,
    ),
];
const BARS: [(Via, &str, &str); 7] = [
    (Via::Direct, "direct AMQP client", "#9aa3ad"),
    (Via::Http, "queueside", "#1769c9"),
    (Via::Dapr, "Dapr", "#d9822b"),
    (Via::DaprMany, "Dapr, 64 components", "#d9822b"),
    (Via::DaprGrpc, "the same over gRPC", "#d9822b"),
    (Via::Camel, "Camel", "#d9822b"),
    (Via::CamelExclusive, "Camel, exclusive queue", "#d9822b"),
];

pub fn draw_chart(out: &mut String, results: &Results) -> Result {
    let mut shapes = String::new();
    let mut y = LINE_HEIGHT;
    for (column, (title, _)) in COLUMNS.iter().enumerate() {
        writeln!(
            shapes,
            r##"<text x="{}" y="{y}" fill="#57606a">{title}</text>"##,
            get_column_x(column)
        )?;
    }
    for (title, broker, operation) in ROWS {
        let case = Case::new(broker, operation);
        let bars: Vec<_> = (BARS.iter())
            .map(|&(via, label, color)| {
                (
                    if via == Via::Direct {
                        case.direct()
                    } else {
                        case.via(via)
                    },
                    label,
                    color,
                )
            })
            .filter(|&(case, ..)| results.median(case, RATE).is_some())
            .collect();
        y += LINE_HEIGHT * 3 / 2;
        writeln!(
            shapes,
            r#"<text x="8" y="{y}" font-weight="bold">{title}, {}</text>"#,
            case.describe_load()
        )?;
        for &(case, label, color) in &bars {
            y += LINE_HEIGHT;
            writeln!(shapes, r#"<text x="8" y="{y}">{label}</text>"#)?;
            for (column, &(_, figure)) in COLUMNS.iter().enumerate() {
                let Some(value) = results.median(case, figure) else {
                    continue;
                };
                let max_value = bars
                    .iter()
                    .filter_map(|&(case, ..)| results.median(case, figure))
                    .fold(value, f64::max);
                let x = get_column_x(column);
                let width = (value / max_value * BAR_WIDTH).ceil() as usize;
                writeln!(
                    shapes,
                    r#"<rect x="{x}" y="{}" width="{width}" height="14" fill="{color}"/>"#,
                    y - 11
                )?;
                writeln!(
                    shapes,
                    r#"<text x="{}" y="{y}">{}</text>"#,
                    x + width + 5,
                    format_number(value)
                )?;
            }
        }
    }
    let width = get_column_x(COLUMNS.len());
    let height = y + LINE_HEIGHT;
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(
        out,
        "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{shapes}</svg>"
    )
}

fn get_column_x(column: usize) -> usize {
    LABEL_WIDTH + 10 + column * COLUMN_WIDTH
}
