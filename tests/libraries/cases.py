"""Models from each library, with that library's own answer for a photo. See tests/library_answers.py."""

import json
import shutil
from functools import partial

import numpy as np
import timm
import torch
import torchvision
import transformers
import ultralytics
from PIL import Image, ImageDraw, ImageFont
from rapidocr_onnxruntime import RapidOCR
from ultralytics.nn.tasks import yaml_model_load
from ultralytics.utils import YAML

from service.export.networks import load_network
from service.export.to_onnx import export
from service.tasks.png import png_text
from tests import ocr, photos
from tests.library_answers import SCORE_TOLERANCE

YOLO_SIDE = 320
NAMES = {index: f"class {index}" for index in range(5)}
LABELS = {"id2label": NAMES, "label2id": {name: index for index, name in NAMES.items()}}


def write_photo(folder, image=None):
    """Saves the case's JPEG, and returns its pixels."""
    image = image or Image.open(photos.FOLDER / "coffee.png").convert("RGB")
    image.save(folder / "photo.jpg", quality=95, subsampling=0)
    return Image.open(folder / "photo.jpg").convert("RGB")


def write_answer(folder, result, **query):
    (folder / "expected.json").write_text(json.dumps({"query": query, "result": result}))


def detections(labels, scores, boxes, image):
    """Boxes are cut to the image, which not every library does."""
    boxes = np.clip(boxes, 0, image.size * 2).tolist()
    return [
        {"label": n, "score": float(s), "box": box} for n, s, box in zip(labels, scores, boxes, strict=True)
    ]


def threshold_for(scores, count=8):
    """A confidence that so many of a random model's scores pass clearly."""
    return max(0.01, float(np.sort(scores)[-min(count, len(scores))]) - 1.1 * SCORE_TOLERANCE)


def settle(module, run, *inputs):
    """Gives batch norms the statistics of an input, so that random weights make features of every layer."""
    # Kernels that only blur keep the network from turning a level's rounding into another answer.
    for conv in (
        each for each in module.modules() if isinstance(each, torch.nn.Conv2d | torch.nn.ConvTranspose2d)
    ):
        conv.weight.data[:] = conv.weight.data.mean((2, 3), keepdim=True)
    norms = [each for each in module.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        # With a bias most activations are in their linear part, and rounding errors are not amplified.
        norm.bias.data.fill_(1.5)
    with torch.no_grad():
        run(*inputs)
    module.eval()


def as_batch(image, side):
    turned = [image, image.transpose(Image.Transpose.ROTATE_90)]
    return torch.stack(
        [torchvision.transforms.functional.to_tensor(each.resize((side, side))) for each in turned]
    )


def yolo(config, folder, **options):
    """Ultralytics' architecture with random weights, exported and predicted with by Ultralytics."""
    torch.manual_seed(0)
    image, plan = write_photo(folder), yaml_model_load(config)
    plan |= {"nc": len(NAMES), "scales": {"n": [0.33, 0.125, 1024]}, "scale": "n"}
    YAML.save(folder / config, plan)
    kind = ultralytics.RTDETR if "rtdetr" in config else ultralytics.YOLO
    model = kind(str(folder / config))
    for name, layer in model.model.model[-1].named_modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.bias is not None:
            layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
            layer.weight.data *= 2
            layer.bias.data.fill_(-2 if "cv3" in name else 3 if "cv2" in name else 0)
    settle(model.model.eval(), model.model, as_batch(image, YOLO_SIDE))
    model.model.pt_path = str(folder / "model.pt")
    exported = model.export(format="onnx", imgsz=YOLO_SIDE, simplify=False, **options)
    (folder / config).unlink()
    predict = partial(kind(exported).predict, image, imgsz=YOLO_SIDE, retina_masks=True)
    [found] = predict()
    if model.task == "classify":
        ranked = zip(found.probs.top5, found.probs.top5conf.tolist(), strict=True)
        return write_answer(
            folder, {"predictions": [{"label": found.names[i], "score": s} for i, s in ranked]}
        )
    if model.task == "semantic":
        return write_answer(folder, {"mask": png_text(found.semantic_mask.data.numpy().astype(np.uint8))})
    [found] = predict(conf=(confidence := threshold_for(found.boxes.conf)))
    listed = detections(
        [found.names[int(i)] for i in found.boxes.cls], found.boxes.conf, found.boxes.xyxy.numpy(), image
    )
    for index, each in enumerate(listed):
        each |= {"mask": png_text(found.masks.data[index].numpy() > 0)} if found.masks else {}
        each |= {"keypoints": found.keypoints.data[index].tolist()} if found.keypoints else {}
    return write_answer(folder, {"detections": listed}, confidence=confidence)


def pipeline_answer(folder, task, model, image):
    """What transformers' pipeline gives for a model's name or folder."""
    pipeline = transformers.pipeline(task, str(model), device="cpu")
    if task == "image-classification":
        return write_answer(folder, {"predictions": pipeline(image)})
    if task == "image-feature-extraction":
        return write_answer(folder, {"embedding": pipeline(image, pool=True)[0]})
    if task == "image-segmentation":
        mask = sum(
            pipeline.model.config.label2id[each["label"]] * (np.asarray(each["mask"]) > 0)
            for each in pipeline(image)
        )
        return write_answer(folder, {"mask": png_text(mask.astype(np.uint8))})
    # The pipeline cuts boxes to whole pixels, so this is its last step but for that.
    with torch.no_grad():
        outputs = pipeline.model(**pipeline.image_processor(image, return_tensors="pt"))
    select = partial(
        pipeline.image_processor.post_process_object_detection, outputs, target_sizes=[image.size[::-1]]
    )
    [found] = select(threshold=(confidence := threshold_for(select(threshold=0)[0]["scores"])))
    labels = [pipeline.model.config.id2label[int(index)] for index in found["labels"]]
    listed = detections(labels, found["scores"], found["boxes"].numpy(), image)
    return write_answer(folder, {"detections": listed}, confidence=confidence)


def saved_and_exported(folder, model, processor, image, size):
    settle(model.eval(), model, processor([image, image.rotate(180)], return_tensors="pt")["pixel_values"])
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    export(load_network(folder), size, folder / "model.onnx")


def segformer(folder):
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=32, **LABELS
    )
    model, image = transformers.SegformerForSemanticSegmentation(config), write_photo(folder)
    model.decode_head.classifier.weight.data -= model.decode_head.classifier.weight.data.mean(1, keepdim=True)
    saved_and_exported(folder, model, transformers.SegformerImageProcessor(size=256), image, (256, 256))
    pipeline_answer(folder, "image-segmentation", folder, image)


def rt_detr(folder):
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=16,
        hidden_sizes=[16, 32, 48, 64],
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone, freeze_backbone_batch_norms=False, encoder_in_channels=[32, 48, 64],
        encoder_hidden_dim=32, encoder_ffn_dim=64, d_model=32, decoder_in_channels=[32] * 3,
        decoder_ffn_dim=64, decoder_layers=2, num_queries=30, **LABELS,
    )  # fmt: skip
    model, image = transformers.RTDetrForObjectDetection(config), write_photo(folder)
    saved_and_exported(folder, model, transformers.RTDetrImageProcessor(size=[256, 256]), image, (256, 256))
    pipeline_answer(folder, "object-detection", folder, image)


def swin2sr(folder):
    """The library leaves the processor's padding in the image, which is cut off here."""
    torch.manual_seed(0)
    config = transformers.Swin2SRConfig(
        embed_dim=12, depths=[2], num_heads=[2], upsampler="pixelshuffledirect"
    )
    model, processor = (
        transformers.Swin2SRForImageSuperResolution(config),
        transformers.Swin2SRImageProcessor(),
    )
    image = write_photo(folder, Image.open(photos.CAT).convert("RGB").resize((75, 50)))
    saved_and_exported(folder, model, processor, image, None)
    with torch.no_grad():
        values = model(**processor(image, return_tensors="pt")).reconstruction[0, :, :100, :150]
    write_answer(
        folder, {"image": png_text((255 * values.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy())}
    )


def faster_rcnn(folder):
    """torchvision's, which resizes for itself and takes one image with no batch axis."""
    torch.manual_seed(0)
    detection, image = torchvision.models.detection, write_photo(folder)
    backbone = torchvision.models.mobilenet_v3_small().features[:6]
    backbone.out_channels = 40
    model = detection.FasterRCNN(
        backbone, min_size=200, rpn_post_nms_top_n_test=50,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((32, 64),), ((0.5, 1.0),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(40 * 9, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, len(NAMES)),
    )  # fmt: skip
    settle(model.eval(), model, [x := torchvision.transforms.functional.to_tensor(image)])
    names = {"input_names": ["image"], "output_names": ["boxes", "labels", "scores"]}
    torch.onnx.export(model, ([x],), folder / "model.onnx", dynamo=False, opset_version=17, **names)
    (folder / "config.json").write_text(json.dumps({"id2label": NAMES}))
    with torch.no_grad():
        [found] = model([x])
    is_kept = found["scores"] > (confidence := threshold_for(found["scores"]))
    labels, scores, boxes = (found[key][is_kept].numpy() for key in ("labels", "scores", "boxes"))
    listed = detections([NAMES[index] for index in labels], scores, boxes, image)
    write_answer(folder, {"detections": listed}, confidence=confidence)


def paddle_ocr(folder):
    """PP-OCRv4's trained recogniser."""
    line = Image.new("RGB", (640, 44), "lightyellow")
    ImageDraw.Draw(line).text((6, 4), ocr.TEXT, "navy", ImageFont.load_default(30))
    shutil.copy(ocr.fetch("recogniser"), folder / "model.onnx")
    [(text, score)], _ = RapidOCR()(write_photo(folder, line), use_det=False, use_cls=False)
    write_answer(folder, {"text": text, "score": score})


def timm_answer(folder, model, image):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        scores, classes = model.eval()(transform(image)[None])[0].softmax(0).topk(5)
    pairs = zip(classes.tolist(), scores.tolist(), strict=True)
    write_answer(folder, {"predictions": [{"label": NAMES[index], "score": score} for index, score in pairs]})


def mobilenet(folder):
    torch.manual_seed(0)
    model, image = timm.create_model("mobilenetv3_small_050", num_classes=len(NAMES)), write_photo(folder)
    settle(model.eval(), model, as_batch(image, 224))
    timm.models.save_for_hf(model, folder, {"label_names": list(NAMES.values())}, safe_serialization=True)
    export(load_network(folder), (224, 224), folder / "model.onnx")
    timm_answer(folder, model, image)


SMALL_CASES = {
    "yolov8": partial(yolo, "yolov8n.yaml"),
    "yolo11-dynamic": partial(yolo, "yolo11n.yaml", dynamic=True),
    "yolov8-nms": partial(yolo, "yolov8n.yaml", nms=True),
    "yolov10": partial(yolo, "yolov10n.yaml"),
    "yolov8-seg": partial(yolo, "yolov8n-seg.yaml"),
    "yolov8-pose": partial(yolo, "yolov8n-pose.yaml"),
    "yolo26-seg": partial(yolo, "yolo26n-seg.yaml", end2end=True),
    "yolov8-pose-nms": partial(yolo, "yolov8n-pose.yaml", nms=True),
    "yolov8-rtdetr": partial(yolo, "yolov8n-rtdetr.yaml"),
    "faster-rcnn": faster_rcnn,
    "yolov8-cls": partial(yolo, "yolov8n-cls.yaml"),
    "yolo26-sem": partial(yolo, "yolo26n-sem.yaml"),
    "rt-detr": rt_detr,
    "segformer": segformer,
    "swin2sr": swin2sr,
    "mobilenet": mobilenet,
    "paddle-ocr": paddle_ocr,
}
