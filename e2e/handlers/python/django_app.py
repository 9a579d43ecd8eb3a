"""A Django push handler with production settings. An order's `sku` selects the response."""

import json
import secrets

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

settings.configure(
    ALLOWED_HOSTS=["shop.example"],
    MIDDLEWARE=["django.middleware.common.CommonMiddleware", "django.middleware.csrf.CsrfViewMiddleware"],
    ROOT_URLCONF=__name__,
    SECRET_KEY=secrets.token_hex(),
)
deferred_skus: set[str] = set()


@csrf_exempt
def price_order(request: HttpRequest) -> HttpResponse:
    sku = json.loads(request.body).get("sku")
    if sku is None:
        return JsonResponse({"error": "sku is required"}, status=422)
    if sku in ("429", "503") and sku not in deferred_skus:
        deferred_skus.add(sku)
        return HttpResponse(status=int(sku), headers={"Retry-After": "1"})
    if sku == "missing":
        raise Http404
    if sku == "crash":
        raise RuntimeError("the database is down")
    return JsonResponse({"cents": 450})


@csrf_exempt
def describe_envelope(request: HttpRequest) -> HttpResponse:
    envelope = json.loads(request.body)
    return JsonResponse({"sku": envelope["json"]["sku"], "noteLength": len(envelope["properties"]["note"])})


def require_csrf_token(_request: HttpRequest) -> HttpResponse:
    return HttpResponse()


urlpatterns = [
    path("orders", price_order),
    path("envelopes", describe_envelope),
    path("protected/", require_csrf_token),
]
app = get_wsgi_application()
