//! `/openapi.json`. The server also validates each request's method and query against it.

use actix_web::{HttpRequest, get, http::Method, web::Data};
use utoipa::{
    OpenApi,
    openapi::{
        self, Content, PathItem, Ref, ResponseBuilder,
        path::{Operation, Parameter, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::{Answer, Problem};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Throughline",
        description = "A self-hosted event pipeline. These are the routes of the stream `main`. For another, add `/streams/NAME` to the base URL."
    ),
    components(schemas(Problem))
)]
struct Base;

pub(super) struct Description(openapi::OpenApi);

/// This description
#[utoipa::path(tag = "node", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
#[get("/openapi.json")]
pub(super) async fn get_openapi(description: Data<Description>) -> Answer {
    super::ok(&description.0)
}

impl Description {
    /// Adds what all routes have in common: the key, and problems as their errors.
    pub fn new(routes: openapi::OpenApi) -> Self {
        let mut document = Base::openapi().merge_from(routes);
        document.info.license = None;
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("key", bearer);

        let content = Content::new(Some(Ref::from_schema_name("Problem")));
        let problem = ResponseBuilder::new().description("A problem");
        let problem = problem.content("application/problem+json", content).build();
        for PathItem { post, put, get, delete, options, .. } in document.paths.paths.values_mut() {
            for operation in [post, put, get, delete, options].into_iter().flatten() {
                let responses = &mut operation.responses.responses;
                responses.entry("default".into()).or_insert_with(|| problem.clone().into());
            }
        }
        Self(document)
    }

    /// The methods that the request's path takes.
    pub fn methods(&self, request: &HttpRequest) -> Vec<Method> {
        self.operations(request).map(|(method, _)| method).collect()
    }

    /// The query parameters that the request's route takes. `None` if there is no such route, or
    /// if it is public: a probe or a page may carry a query that is not meant for us.
    pub fn query_parameters(&self, request: &HttpRequest) -> Option<Vec<&Parameter>> {
        let (_, operation) =
            self.operations(request).find(|(method, _)| method == request.method())?;
        operation.security.as_ref()?;
        let parameters =
            operation.parameters.iter().flatten().filter_map(|parameter| match parameter {
                openapi::RefOr::T(parameter) => Some(parameter),
                openapi::RefOr::Ref(_) => None,
            });
        Some(parameters.filter(|parameter| parameter.parameter_in == ParameterIn::Query).collect())
    }

    fn operations(&self, request: &HttpRequest) -> impl Iterator<Item = (Method, &Operation)> {
        // The path as the router sees it, which is partly decoded.
        let pattern = request.resource_map().match_pattern(request.match_info().as_str());
        // The description leaves out the expression that lets a parameter hold slashes.
        let path = pattern.and_then(|pattern| self.0.paths.paths.get(&pattern.replace(":.*", "")));
        let by_method = path.into_iter().flat_map(|path| {
            [
                (Method::POST, &path.post),
                (Method::PUT, &path.put),
                (Method::PATCH, &path.patch),
                (Method::GET, &path.get),
                (Method::DELETE, &path.delete),
                (Method::OPTIONS, &path.options),
            ]
        });
        by_method.filter_map(|(method, operation)| Some((method, operation.as_ref()?)))
    }
}
