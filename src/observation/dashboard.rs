pub(super) fn routes() -> Vec<crate::http::Route> {
    Vec::new()
}
