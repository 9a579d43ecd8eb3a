//! What a pod requests and is limited to before the sidecar is added, computed as Kubernetes computes it.

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};

use crate::injector::quantity::Resource;

/// A request and a limit of one resource.
#[derive(Clone, Copy, Debug, Default)]
pub struct Amounts {
    pub request: Option<f64>,
    pub limit: Option<f64>,
}

impl Amounts {
    pub fn new(requirements: Option<&ResourceRequirements>, resource: Resource) -> Self {
        Self {
            request: requirements.and_then(|requirements| resource.get_amount(&requirements.requests)),
            limit: requirements.and_then(|requirements| resource.get_amount(&requirements.limits)),
        }
    }

    /// Returns the request, which the API server defaults to the limit.
    pub fn get_effective_request(self) -> Option<f64> {
        self.request.or(self.limit)
    }
}

/// A pod's use of one resource. The sidecar runs beside every other container, so it adds to both totals.
#[derive(Clone, Copy, Debug)]
pub struct PodUsage {
    /// The largest sum of the requests of containers that run at the same time.
    pub total_request: f64,
    /// The same for their limits. A container without a limit adds nothing.
    pub total_limit: f64,
    /// The values in the pod's own `spec.resources`, which replace the totals in quotas and LimitRanges.
    pub pod_level: Amounts,
    /// What the pod's RuntimeClass adds.
    pub overhead: f64,
}

impl PodUsage {
    pub fn new(pod: &PodSpec, resource: Resource) -> Self {
        Self {
            total_request: compute_total(pod, resource, Amounts::get_effective_request),
            total_limit: compute_total(pod, resource, |amounts| amounts.limit),
            pod_level: Amounts::new(pod.resources.as_ref(), resource),
            overhead: resource.get_amount(&pod.overhead).unwrap_or_default(),
        }
    }
}

fn compute_total(pod: &PodSpec, resource: Resource, select_amount: fn(Amounts) -> Option<f64>) -> f64 {
    let get_amount = |container: &Container| {
        select_amount(Amounts::new(container.resources.as_ref(), resource)).unwrap_or_default()
    };
    let mut running_total = 0.0;
    let mut init_peak: f64 = 0.0;
    for container in pod.init_containers.iter().flatten() {
        if container.restart_policy.as_deref() == Some("Always") {
            running_total += get_amount(container);
        } else {
            init_peak = init_peak.max(running_total + get_amount(container));
        }
    }
    init_peak.max(running_total + pod.containers.iter().map(get_amount).sum::<f64>())
}

/// Returns true if the pod's own `spec.resources` has CPU or memory. That alone then decides its QoS class.
pub fn has_pod_level_resources(pod: &PodSpec) -> bool {
    Resource::ALL.into_iter().any(|resource| {
        let amounts = Amounts::new(pod.resources.as_ref(), resource);
        amounts.get_effective_request().is_some()
    })
}

/// Returns true if the pod has the QoS class Guaranteed because of its containers.
pub fn has_guaranteed_containers(pod: &PodSpec) -> bool {
    !has_pod_level_resources(pod)
        && list_container_amounts(pod)
            .all(|amounts| amounts.limit > Some(0.0) && amounts.get_effective_request() == amounts.limit)
}

/// Returns true if the pod has the QoS class BestEffort.
pub fn is_best_effort(pod: &PodSpec) -> bool {
    !has_pod_level_resources(pod)
        && list_container_amounts(pod)
            .all(|amounts| amounts.request <= Some(0.0) && amounts.limit <= Some(0.0))
}

fn list_container_amounts(pod: &PodSpec) -> impl Iterator<Item = Amounts> {
    let containers = pod.init_containers.iter().flatten().chain(&pod.containers);
    containers.flat_map(|container| {
        Resource::ALL.map(|resource| Amounts::new(container.resources.as_ref(), resource))
    })
}
