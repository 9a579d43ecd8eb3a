//! The sidecar's performance goals, evaluated from the results.

use e2e::fixtures::BrokerKind;

use crate::case::{Case, Operation, Size, Via};
use crate::results::{CPU, Figure, IDLE, P50, P99, PEAK, RAMP_UP, RATE, READY, Results};

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

pub struct Goal {
    pub title: String,
    pub target: String,
    pub unit: &'static str,
    pub measured: Option<f64>,
    /// `None` if the case that the bound is derived from was not measured.
    pub bound: Option<Bound>,
}

impl Goal {
    pub fn met(&self) -> Option<bool> {
        Some(match self.bound? {
            Bound::AtLeast(bound) => self.measured? >= bound,
            Bound::AtMost(bound) => self.measured? <= bound,
        })
    }
}

struct GoalEvaluator<'a> {
    results: &'a Results,
    goals: Vec<Goal>,
}

struct Peer(&'static str, &'static [Via]);

const DAPR: Peer = Peer("Dapr", &Via::DAPR);
const CAMEL: Peer = Peer("Camel", &Via::CAMEL);

pub fn evaluate_goals(results: &Results) -> Vec<Goal> {
    use Operation::*;
    let rabbitmq = |operation| Case::new(BrokerKind::RabbitMq, operation);
    let artemis = |operation| Case::new(BrokerKind::Artemis, operation);
    let mut evaluator = GoalEvaluator {
        results,
        goals: Vec::new(),
    };

    evaluator.add_throughput_goal("confirmed sends", rabbitmq(Send), 3.0, DAPR);
    evaluator.add_throughput_goal("pushed messages", rabbitmq(Push), 3.0, DAPR);
    evaluator.add_throughput_goal("request-reply, Artemis", artemis(Request), 2.0, CAMEL);
    evaluator.add_cost_goal("CPU per send", "µs", rabbitmq(Send), CPU, DAPR);
    evaluator.add_cost_goal("CPU per pushed message", "µs", rabbitmq(Push), CPU, DAPR);
    evaluator.add_cost_goal("CPU per send, Artemis", "µs", artemis(Send), CPU, CAMEL);
    evaluator.add_cost_goal("CPU per request, Artemis", "µs", artemis(Request), CPU, CAMEL);
    evaluator.add_latency_goal("p50", rabbitmq(Send).callers(1), P50);
    evaluator.add_latency_goal("p99", rabbitmq(Send).callers(1), P99);
    evaluator.add_cost_goal("memory, idle", "MiB", rabbitmq(Send), IDLE, DAPR);
    evaluator.add_cost_goal("memory, sending", "MiB", rabbitmq(Send), PEAK, DAPR);
    evaluator.add_share_of_direct_goal("gRPC Publish stream", rabbitmq(Batch).via(Via::Grpc), 0.9);
    evaluator.add_share_of_direct_goal("batch sends", rabbitmq(Batch), 0.9);
    evaluator.add_share_of_direct_goal("gRPC Consume stream", rabbitmq(PullBatch).via(Via::Grpc), 0.9);
    evaluator.add_share_of_direct_goal("batch pulls", rabbitmq(PullBatch), 0.9);
    evaluator.add_large_body_goal(rabbitmq(Send).callers(16));
    evaluator.add_scaling_goal(
        "CPU per send, 1,000 callers",
        rabbitmq(Send).callers(1000),
        rabbitmq(Send),
    );
    evaluator.add_scaling_goal(
        "CPU per send, 200 queues",
        rabbitmq(Send).destinations(200),
        rabbitmq(Send),
    );

    for (broker, suffix) in [(BrokerKind::RabbitMq, ""), (BrokerKind::Artemis, ", Artemis")] {
        for (title, operation) in [
            ("confirmed sends", Send),
            ("request-reply", Request),
            ("single pulls, each acking the one before", PullNext),
            ("single pulls, with a call for each ack", Pull),
            ("pushed messages", Push),
        ] {
            evaluator.add_share_of_direct_goal(
                &format!("{title}{suffix}"),
                Case::new(broker, operation),
                0.5,
            );
        }
        let next = Case::new(broker, PullNext);
        let title = format!("single pulls, each acking the one before{suffix}");
        evaluator.add_share_of_direct_goal(&format!("{title}, Unix socket"), next.via(Via::Unix), 0.5);
        let stream_bound = results
            .median(next.direct_stream(), RATE)
            .map(|stream| Bound::AtLeast(0.5 * stream));
        evaluator.add(&title, "0.5 × the direct stream", "/s", next, RATE, stream_bound);
    }
    evaluator.add_share_of_direct_goal("atomic batches, Artemis", artemis(Transaction), 0.5);
    let pooled_bound = results
        .median(rabbitmq(Unpooled), RATE)
        .map(|rate| Bound::AtLeast(10.0 * rate));
    evaluator.add(
        "pooled request-reply",
        "10 × a new reply queue each time",
        "/s",
        rabbitmq(Request),
        RATE,
        pooled_bound,
    );
    evaluator.add_limit_goal("start until ready", "ms", rabbitmq(Request), READY, 100.0);
    evaluator.add_limit_goal("memory, idle", "MiB", rabbitmq(Request), IDLE, 10.0);
    evaluator.add_limit_goal("memory, 64 requesters", "MiB", rabbitmq(Request), PEAK, 15.0);
    evaluator.add_limit_goal(
        "memory, backlog of a million",
        "MiB",
        rabbitmq(Backlog).size(Size::B100),
        PEAK,
        30.0,
    );
    evaluator.add_limit_goal(
        "50 ms handler at 90% of the ideal rate",
        "s",
        rabbitmq(SlowPush),
        RAMP_UP,
        2.0,
    );
    evaluator.goals
}

impl GoalEvaluator<'_> {
    fn add(
        &mut self,
        title: &str,
        target: &str,
        unit: &'static str,
        case: Case,
        figure: Figure,
        bound: Option<Bound>,
    ) {
        self.add_value(title, target, unit, self.results.median(case, figure), bound);
    }

    fn add_value(
        &mut self,
        title: &str,
        target: &str,
        unit: &'static str,
        measured: Option<f64>,
        bound: Option<Bound>,
    ) {
        self.goals.push(Goal {
            title: title.to_owned(),
            target: target.to_owned(),
            unit,
            measured,
            bound,
        });
    }

    fn add_throughput_goal(&mut self, title: &str, case: Case, factor: f64, Peer(peer, vias): Peer) {
        let rates = self
            .results
            .highest(case, vias, RATE)
            .zip(self.results.median(case.direct(), RATE));
        let bound = rates.map(|(peer_value, direct)| Bound::AtLeast((factor * peer_value).min(0.9 * direct)));
        self.add(
            title,
            &format!("{factor} × {peer}, or 0.9 × direct if lower"),
            "/s",
            case,
            RATE,
            bound,
        );
    }

    fn add_cost_goal(
        &mut self,
        title: &str,
        unit: &'static str,
        case: Case,
        figure: Figure,
        Peer(peer, vias): Peer,
    ) {
        let bound = self
            .results
            .lowest(case, vias, figure)
            .map(|peer_value| Bound::AtMost(peer_value / 5.0));
        self.add(title, &format!("a fifth of {peer}'s"), unit, case, figure, bound);
    }

    fn add_latency_goal(&mut self, percentile: &str, case: Case, figure: Figure) {
        let direct = self.results.median(case.direct(), figure);
        let added = |latency: Option<f64>| Some(latency? - direct?);
        // If Dapr appears to add no latency, the broker's own variance has masked it.
        let peer_value =
            added(self.results.lowest(case, &Via::DAPR, figure)).filter(|&peer_value| peer_value > 0.0);
        let bound = peer_value.map(|peer_value| Bound::AtMost(peer_value / 2.0));
        let sidecar_value = added(self.results.median(case, figure));
        self.add_value(
            &format!("latency added for one caller, {percentile}"),
            "half of Dapr's",
            "ms",
            sidecar_value,
            bound,
        );
    }

    fn add_share_of_direct_goal(&mut self, title: &str, case: Case, share: f64) {
        let bound = self
            .results
            .median(case.direct(), RATE)
            .map(|direct| Bound::AtLeast(share * direct));
        self.add(title, &format!("{share} × direct"), "/s", case, RATE, bound);
    }

    fn add_large_body_goal(&mut self, case: Case) {
        let mib = |size: Size| {
            Some(self.results.median(case.size(size), RATE)? * size.bytes() as f64 / f64::from(1 << 20))
        };
        let large = mib(Size::Mib4);
        let bound = mib(Size::Kib64).map(Bound::AtLeast);
        self.add_value(
            "4 MiB bodies",
            "the bytes a second of 64 KiB bodies",
            "MiB/s",
            large,
            bound,
        );
    }

    fn add_scaling_goal(&mut self, title: &str, case: Case, base: Case) {
        let bound = self.results.median(base, CPU).map(|cpu| Bound::AtMost(1.2 * cpu));
        self.add(
            title,
            "1.2 × that with 64 callers and one queue",
            "µs",
            case,
            CPU,
            bound,
        );
    }

    fn add_limit_goal(&mut self, title: &str, unit: &'static str, case: Case, figure: Figure, limit: f64) {
        self.add(
            title,
            "a fixed limit",
            unit,
            case,
            figure,
            Some(Bound::AtMost(limit)),
        );
    }
}
