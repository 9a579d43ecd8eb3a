//! Derives the bounds on the sidecar's request and limit of one resource from the namespace's LimitRanges and
//! ResourceQuotas, and from the pod's own `spec.resources`.

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem, PodSpec, ResourceQuota};
use kube::ResourceExt;

use super::pod_usage::{PodUsage, has_pod_level_resources};
use crate::injector::quantity::{Quantities, Resource, parse_quantity};

/// The objects that restrict the resources of a namespace's pods.
#[derive(Debug, Default)]
pub struct NamespacePolicies {
    pub limit_ranges: Vec<LimitRange>,
    pub quotas: Vec<ResourceQuota>,
}

/// An upper bound on the sidecar's request or limit.
#[derive(Clone, Debug)]
pub struct Maximum {
    pub amount: f64,
    /// What imposes it, as a noun phrase for messages.
    pub source: String,
    /// Whether it rises when other pods end, as the remainder of a quota does.
    pub is_temporary: bool,
}

impl Maximum {
    pub fn new(amount: f64, source: impl Into<String>) -> Self {
        Self {
            amount: amount.max(0.0),
            source: source.into(),
            is_temporary: false,
        }
    }
}

/// The bounds on one resource of the sidecar.
#[derive(Debug, Default)]
pub struct Constraints {
    /// The lower bound on both the request and the limit.
    pub minimum: f64,
    pub request_maxima: Vec<Maximum>,
    pub limit_maxima: Vec<Maximum>,
    /// The maximum of the sidecar's limit divided by its request.
    pub container_ratio: Option<f64>,
    /// The same for the totals of all containers.
    pub pod_ratio: Option<f64>,
    /// Whether a sidecar without a limit would be rejected, or would get a default one.
    pub needs_limit: bool,
    /// The same for a request.
    pub needs_request: bool,
}

impl Constraints {
    pub fn new(pod: &PodSpec, usage: &PodUsage, resource: Resource, policies: &NamespacePolicies) -> Self {
        let mut constraints = Self::default();
        if let Some(limit) = usage.pod_level.limit {
            constraints
                .limit_maxima
                .push(Maximum::new(limit, "the pod's spec.resources"));
        }
        for limit_range in &policies.limit_ranges {
            let source = format!("LimitRange {:?}", limit_range.name_any());
            for item in limit_range.spec.iter().flat_map(|spec| &spec.limits) {
                match item.type_.as_str() {
                    "Container" => constraints.add_container_range(item, resource, &source),
                    "Pod" => constraints.add_pod_range(item, usage, resource, &source),
                    _ => {}
                }
            }
        }
        for quota in policies
            .quotas
            .iter()
            .filter(|quota| is_quota_applied(quota, pod))
        {
            constraints.add_quota(quota, pod, usage, resource);
        }
        constraints
    }

    /// Lowers `container_ratio` to at most `ratio`.
    pub fn restrict_container_ratio(&mut self, ratio: f64) {
        self.container_ratio = Some(ratio.min(self.container_ratio.unwrap_or(ratio)));
        self.needs_limit = true;
    }

    fn add_container_range(&mut self, item: &LimitRangeItem, resource: Resource, source: &str) {
        if let Some(minimum) = resource.get_amount(&item.min) {
            self.minimum = self.minimum.max(minimum);
        }
        if let Some(maximum) = resource.get_amount(&item.max) {
            self.request_maxima.push(Maximum::new(maximum, source));
            self.limit_maxima.push(Maximum::new(maximum, source));
        }
        if let Some(ratio) = get_ratio(item, resource) {
            self.restrict_container_ratio(ratio);
        }
        let has_amount = |quantities: &Quantities| resource.get_amount(quantities).is_some();
        self.needs_limit |= has_amount(&item.max) || has_amount(&item.default);
        self.needs_request |= has_amount(&item.min) || has_amount(&item.default_request);
    }

    fn add_pod_range(&mut self, item: &LimitRangeItem, usage: &PodUsage, resource: Resource, source: &str) {
        let has_pod_level_request = usage.pod_level.get_effective_request().is_some();
        if let Some(maximum) = resource.get_amount(&item.max) {
            if !has_pod_level_request {
                let remainder = maximum - usage.total_request;
                self.request_maxima.push(Maximum::new(remainder, source));
            }
            if usage.pod_level.limit.is_none() {
                let remainder = maximum - usage.total_limit;
                self.limit_maxima.push(Maximum::new(remainder, source));
            }
        }
        if let Some(ratio) = get_ratio(item, resource).filter(|_| !has_pod_level_request) {
            self.pod_ratio = Some(ratio.min(self.pod_ratio.unwrap_or(ratio)));
        }
    }

    fn add_quota(&mut self, quota: &ResourceQuota, pod: &PodSpec, usage: &PodUsage, resource: Resource) {
        let get_remainder = |key: &str, total: f64| {
            let hard = resource.get_named_amount(&quota.spec.as_ref()?.hard, key)?;
            let status = quota.status.as_ref();
            let used = status.and_then(|status| resource.get_named_amount(&status.used, key));
            let remainder = hard - used.unwrap_or_default() - total - usage.overhead;
            Some(Maximum {
                is_temporary: true,
                ..Maximum::new(remainder, format!("ResourceQuota {:?}", quota.name_any()))
            })
        };
        let needs_container_values = !has_pod_level_resources(pod);
        let [limit_key, request_keys @ ..] = list_quota_keys(resource);
        for remainder in request_keys
            .iter()
            .filter_map(|key| get_remainder(key, usage.total_request))
        {
            self.needs_request |= needs_container_values;
            if usage.pod_level.get_effective_request().is_none() {
                self.request_maxima.push(remainder);
            }
        }
        if let Some(remainder) = get_remainder(&limit_key, usage.total_limit) {
            self.needs_limit |= needs_container_values;
            if usage.pod_level.limit.is_none() {
                self.limit_maxima.push(remainder);
            }
        }
    }
}

/// The API server compares ratios in floating point, so a fractional one is not used up exactly.
fn get_ratio(item: &LimitRangeItem, resource: Resource) -> Option<f64> {
    let ratio = parse_quantity(&item.max_limit_request_ratio.as_ref()?.get(resource.name())?.0)?;
    Some(
        if ratio.fract() == 0.0 {
            ratio
        } else {
            ratio * (1.0 - 1e-9)
        }
        .max(1.0),
    )
}

/// Returns the key for the limit in a quota, followed by the two keys for the request.
fn list_quota_keys(resource: Resource) -> [String; 3] {
    ["limits.", "requests.", ""].map(|prefix| format!("{prefix}{}", resource.name()))
}

/// Returns true if `quota` applies to the pod, and requires CPU or memory values from each of its containers.
pub fn is_compute_quota(quota: &ResourceQuota, pod: &PodSpec) -> bool {
    let hard = quota.spec.as_ref().and_then(|spec| spec.hard.as_ref());
    let mut keys = Resource::ALL.into_iter().flat_map(list_quota_keys);
    is_quota_applied(quota, pod) && hard.is_some_and(|hard| keys.any(|key| hard.contains_key(&key)))
}

/// Evaluates the quota's scopes for the pod with a sidecar that has requests.
fn is_quota_applied(quota: &ResourceQuota, pod: &PodSpec) -> bool {
    let Some(spec) = &quota.spec else {
        return false;
    };
    let priority_class = pod.priority_class_name.as_ref().filter(|name| !name.is_empty());
    let is_in_scope = |scope: &str, operator: &str, values: &[String]| match (scope, operator) {
        ("Terminating", _) => pod.active_deadline_seconds.is_some(),
        ("NotTerminating", _) => pod.active_deadline_seconds.is_none(),
        ("NotBestEffort", _) => true,
        ("PriorityClass", "Exists") => priority_class.is_some(),
        ("PriorityClass", "DoesNotExist") => priority_class.is_none(),
        ("PriorityClass", "In") => priority_class.is_some_and(|name| values.contains(name)),
        ("PriorityClass", "NotIn") => priority_class.is_none_or(|name| !values.contains(name)),
        ("CrossNamespacePodAffinity", _) => has_cross_namespace_affinity(pod),
        _ => false,
    };
    let selector = spec.scope_selector.iter();
    let mut expressions = selector.flat_map(|selector| selector.match_expressions.iter().flatten());
    spec.scopes
        .iter()
        .flatten()
        .all(|scope| is_in_scope(scope, "Exists", &[]))
        && expressions.all(|expression| {
            let values = expression.values.as_deref().unwrap_or_default();
            is_in_scope(&expression.scope_name, &expression.operator, values)
        })
}

fn has_cross_namespace_affinity(pod: &PodSpec) -> bool {
    let Some(affinity) = &pod.affinity else {
        return false;
    };
    let attracting_terms = affinity.pod_affinity.iter().map(|terms| {
        (
            &terms.required_during_scheduling_ignored_during_execution,
            &terms.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let repelling_terms = affinity.pod_anti_affinity.iter().map(|terms| {
        (
            &terms.required_during_scheduling_ignored_during_execution,
            &terms.preferred_during_scheduling_ignored_during_execution,
        )
    });
    attracting_terms
        .chain(repelling_terms)
        .any(|(required, preferred)| {
            let preferred = preferred.iter().flatten().map(|term| &term.pod_affinity_term);
            required.iter().flatten().chain(preferred).any(|term| {
                term.namespace_selector.is_some()
                    || term.namespaces.as_ref().is_some_and(|names| !names.is_empty())
            })
        })
}
