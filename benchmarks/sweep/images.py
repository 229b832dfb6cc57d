"""Random images in the forms that processors give them. Each form takes the images' sizes, in units of its own."""

import inspect

import torch

from .configs import IMAGE, PATCH


def forms_for(model):
    """Return the forms that the model's arguments allow. The model itself shows which one is right, by running."""
    named = inspect.signature(model.forward).parameters
    forms = [form for form in FORMS if all(name in named for name in form([(1, 1)]))]
    any_size = getattr(getattr(model.config, "vision_config", None), "model_type", None) == "pixtral"
    return [form for form in forms if form is not _padded or any_size]


def _patches(*shape):
    def form(sizes):
        grids = torch.tensor([(1, 4 * high, 4 * wide) for high, wide in sizes])
        return {"pixel_values": torch.randn(int(grids.prod(1).sum()), *shape), "image_grid_thw": grids}

    return form


def _merged_patches(sizes):
    return _patches(3 * PATCH**2)(sizes) | {"image_merge_sizes": torch.full((len(sizes),), 2)}


def _placed_patches(side, pixels):
    def form(sizes):
        places = torch.full((len(sizes), 4 * side**2, 2), -1)
        for row, (high, wide) in zip(places, sizes, strict=True):
            grid = torch.cartesian_prod(torch.arange(side * high), torch.arange(side * wide)).flip(1)
            row[: len(grid)] = grid
        return {"pixel_values": torch.rand(*places.shape[:2], 3 * pixels**2), "image_position_ids": places}

    return form


def _masked_patches(sizes):
    shapes = 4 * torch.tensor(sizes)
    mask = (torch.arange(64) < shapes.prod(1, keepdim=True)).int()
    pixels = torch.randn(len(sizes), 64, 3 * PATCH**2)
    return {"pixel_values": pixels, "spatial_shapes": shapes, "pixel_attention_mask": mask}


def _tiles(sizes):
    tiles = 1 + max(high * wide for high, wide in sizes)
    return {"pixel_values": torch.randn(len(sizes), tiles, 3, IMAGE, IMAGE), "image_sizes": IMAGE * torch.tensor(sizes)}


def _padded(sizes):
    pixels = IMAGE // 2 * torch.tensor(sizes)
    return {"pixel_values": torch.randn(len(sizes), 3, *pixels.amax(0).tolist()), "image_sizes": pixels}


def _square(sizes):
    return {"pixel_values": torch.randn(len(sizes), 3, IMAGE, IMAGE)}


def _stacked(sizes):
    return {"pixel_values": _square(sizes)["pixel_values"][None]}


def _stacked_with_mask(sizes):
    return _stacked(sizes) | {"pixel_attention_mask": torch.ones(1, len(sizes), IMAGE, IMAGE, dtype=torch.bool)}


def _beside_videos(sizes):
    return {"pixel_values_images": _square(sizes)["pixel_values"]}


def _two_resolutions(sizes):
    return _square(sizes) | {"high_res_pixel_values": _square(sizes)["pixel_values"]}


def _strip(sizes):
    grids = 4 * torch.tensor(sizes)
    return {"pixel_values": torch.randn(1, 3, PATCH, PATCH * int(grids.prod(1).sum())), "target_sizes": grids.int()}


def _planar_patches(sizes):
    pixels, grids = _patches(3 * PATCH**2)(sizes).values()
    return {"pixel_values": pixels, "image_grid_hw": grids[:, 1:]}


def _merged_squares(sizes):
    grids = torch.tensor([(1, 2 * high, 2 * wide) for high, wide in sizes])
    return {"pixel_values": torch.randn(int(grids.prod(1).sum()), 2 * PATCH, 2 * PATCH, 3), "image_grid_thw": grids}


def _channels_last(sizes):
    return {"pixel_values": torch.randn(sum(4 * high * wide for high, wide in sizes), 2, PATCH, PATCH, 3)}


def _pooled_crops(sizes):
    count, patches = len(sizes), (IMAGE // PATCH) ** 2
    return {
        "pixel_values": torch.randn(count, patches, 3 * PATCH**2),
        "image_token_pooling": torch.arange(patches).view(-1, 4).repeat(count, 1),
        "image_grids": torch.tensor([[2, 2, 0, 0]] * count),
        "image_num_crops": torch.ones(count, dtype=torch.long),
    }


def _stacked_tiles(sizes):
    return _stacked(sizes) | {"pixel_attention_mask": torch.ones(1, len(sizes), dtype=torch.bool)}


def _cross_attended(sizes):
    return {
        "pixel_values": torch.randn(1, len(sizes), 4, 3, IMAGE, IMAGE),
        "aspect_ratio_ids": torch.full((1, len(sizes)), 6),
        "aspect_ratio_mask": torch.ones(1, len(sizes), 4, dtype=torch.long),
    }


def _with_instruction(sizes):
    return _square(sizes) | {"qformer_input_ids": torch.arange(100, 105).repeat(len(sizes), 1)}


def _flattened(sizes):
    places = 1 + torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(len(sizes), -1, -1)
    return {"flattened_patches": torch.cat([places, torch.randn(len(sizes), 16, 64)], -1)}


def _bare_patches(sizes):
    return {"pixel_values": torch.randn(sum(4 * high * wide for high, wide in sizes), 3 * PATCH**2)}


FORMS = [
    _merged_patches,
    _patches(3 * 2 * PATCH**2),
    _patches(3 * PATCH**2),
    _patches(3, PATCH, PATCH),
    _placed_patches(6, PATCH),
    _placed_patches(2, 3 * PATCH),
    _masked_patches,
    _strip,
    _two_resolutions,
    _stacked_with_mask,
    _beside_videos,
    _planar_patches,
    _merged_squares,
    _pooled_crops,
    _stacked_tiles,
    _cross_attended,
    _with_instruction,
    _flattened,
    _tiles,
    _padded,
    _square,
    _stacked,
    _channels_last,
    _bare_patches,
]
