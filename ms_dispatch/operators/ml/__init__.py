"""The classical models and feature encoders of `ai.onnx.ml`."""

#: The ops that each module defines.
OPS = {
    "encoders": "ai.onnx.ml::CategoryMapper ai.onnx.ml::LabelEncoder ai.onnx.ml::OneHotEncoder",
    "features": """
        ai.onnx.ml::ArrayFeatureExtractor ai.onnx.ml::Binarizer ai.onnx.ml::CastMap
        ai.onnx.ml::DictVectorizer ai.onnx.ml::FeatureVectorizer ai.onnx.ml::Imputer
        ai.onnx.ml::Normalizer ai.onnx.ml::Scaler ai.onnx.ml::ZipMap
    """,
    "linear_models": """
        ai.onnx.ml::LinearClassifier ai.onnx.ml::LinearRegressor ai.onnx.ml::SVMClassifier
        ai.onnx.ml::SVMRegressor ms_dispatch::CouplePairs
    """,
    "trees": """
        ai.onnx.ml::TreeEnsemble ai.onnx.ml::TreeEnsembleClassifier
        ai.onnx.ml::TreeEnsembleRegressor ms_dispatch::Forest ms_dispatch::RoundedForest
    """,
}
